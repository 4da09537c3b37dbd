"""`grt search`."""

import argparse
import json
import logging
import os
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import add_corpus_options, parse_positive_int, parse_text
from .terminal import escape_unprintable

if TYPE_CHECKING:
    from ..corpus.search import Match, Searcher


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "search",
        help="search directories, documents and tables by meaning and keywords",
        usage="%(prog)s [options] PATH... [QUERY]",
        description="The leading arguments that exist are searched, and what follows is the query. "
        "With no query, queries are read from standard input, one a line.",
    )
    add = parser.add_argument
    add("arguments", nargs="+", metavar="PATH... [QUERY]", help="directories, documents, tables, or a file of lines")
    add("-q", "--query", action="append", type=parse_text, help="a query, or several; the arguments are then all paths")
    add("-k", "--top-k", type=parse_positive_int, default=10, metavar="K", help="hits to show (default: 10)")
    add("--json", action="store_true", help="print a JSON object for each hit")
    add("--list-skipped", action="store_true", help="list the files that are not searched, on standard error")
    add_search_options(parser)
    parser.set_defaults(run=_run_search)
    parser.parse_known_args = parser.parse_known_intermixed_args  # options may come between the paths and the query


def add_search_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `grt search` and `grt mcp` share."""
    add = parser.add_argument
    add("--include", action="append", default=[], metavar="GLOB", help="search only matching files; repeatable")
    add("--exclude", action="append", default=[], metavar="GLOB", help="omit matching files; repeatable")
    add("--keyword-weight", type=_parse_fraction, metavar="W", help="from 0, the cosine alone, to 1, keywords alone")
    add("--split", choices=["rows", "passages"], help="how named files are read (default: by their type)")
    add_cache_option(parser)
    add_corpus_options(parser)


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", metavar="DIRECTORY", help="where indexes are kept (default: the Hugging Face cache)")


def get_searcher_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("include", "exclude", "column", "encoding", "split", "cache")}


def _parse_fraction(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the paths, which are the leading arguments that exist, and the queries. Reject ambiguous arguments."""
    exists = [os.path.lexists(argument) for argument in arguments]
    path_count = max(1, [*exists, False].index(False))
    paths = arguments[:path_count]
    queries = arguments[path_count:]
    hint = "put -q before each query"
    if path_count > 1 and not queries and _is_bare_word(paths[-1]):
        if path_count == 2 and Path(paths[0]).is_file():
            return paths[:1], paths[1:]
        raise ValueError(f"{paths[-1]} may be a path or the query: write ./{paths[-1]} for the path, or {hint}")
    if len(queries) > 1:
        for query, query_exists in zip(queries, exists[path_count:], strict=True):
            if not _is_bare_word(query) and (query_exists or _is_path_like(query, paths[0])):
                reason = "follows a query" if query_exists else "does not exist"
                raise ValueError(f"{query} looks like a path, but {reason}: name the paths first, or {hint}")
        if path_count > 1 or Path(paths[0]).is_dir():
            raise ValueError(f"{queries[0]} does not exist: put a query of several words in quotes, or {hint}")
    return paths, queries


def _is_bare_word(argument: str) -> bool:
    return "." not in argument and "/" not in argument and os.sep not in argument


def _is_path_like(argument: str, reference_path: str) -> bool:
    """Return whether `argument` has the suffix of `reference_path`, or has a parent directory that exists."""
    candidate = Path(argument)
    has_suffix = bool(candidate.suffix) and candidate.suffix == Path(reference_path).suffix and " " not in argument
    return has_suffix or (len(candidate.parts) > 1 and os.path.lexists(candidate.parent))


def _run_search(args: argparse.Namespace) -> None:
    from ..corpus.encoders import open_encoder
    from ..corpus.search.searcher import KEYWORD_WEIGHT, EmptyQueryError, Searcher

    paths, queries = (args.arguments, args.query) if args.query else split_arguments(args.arguments)
    encoder = open_encoder(args.model, args.device, args.batch_size)
    searcher = Searcher(encoder, *paths, progress=not args.quiet, **get_searcher_options(args))
    keyword_weight = KEYWORD_WEIGHT if args.keyword_weight is None else args.keyword_weight
    shows_paths = len(paths) > 1 or Path(paths[0]).is_dir()
    listed_files: set[Path] = set()

    def print_results(batch: list[str], has_headings: bool) -> None:
        try:
            results = searcher.search(_validate_queries(batch), args.top_k, keyword_weight)
        finally:
            if args.list_skipped:
                _list_skipped(searcher, listed_files)
        for query, matches in zip(batch, results, strict=True):
            if has_headings and not args.json:
                print(f"{escape_unprintable(query)}:")
            for match in matches:
                print(_format_json(query, match) if args.json else _format_text(match, shows_paths))
        sys.stdout.flush()  # a program may wait for the results before it writes its next query

    if queries:
        print_results(queries, len(queries) > 1)
        return
    has_searched = False
    for query in _iter_input_queries():
        try:
            print_results([query], not sys.stdin.isatty())
            has_searched = True
        except EmptyQueryError as error:
            logging.getLogger("grt").warning("%s", error)
    if not has_searched and not (sys.stdin and sys.stdin.isatty()):
        raise ValueError("there is no query: give one after the paths, with -q, or on standard input")


def _list_skipped(searcher: Searcher, listed_files: set[Path]) -> None:
    for file in searcher.skipped:
        if file.path not in listed_files:
            listed_files.add(file.path)
            print(f"  {escape_unprintable(file)}", file=sys.stderr)


def _validate_queries(queries: list[str]) -> list[str]:
    try:
        return [parse_text(query) for query in queries]
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"the query {error}") from None


def _iter_input_queries() -> Iterator[str]:
    while sys.stdin:
        if sys.stdin.isatty():
            print("query> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if query := line.removeprefix("\ufeff").strip():
            yield query


def _format_json(query: str, match: Match) -> str:
    fields = {"query": query, "score": match.score, "path": str(match.path)}
    if match.sheet is not None:
        fields |= {"sheet": match.sheet, "cell_range": match.cell_range}
    fields |= {match.unit: match.line, f"end_{match.unit}": match.end_line, "text": match.text}
    for name, cell in match.columns.items():
        key = name
        while key in fields or (key != name and key in match.columns):
            key = f"column_{key}"
        fields[key] = cell
    return json.dumps(fields)


def _format_text(match: Match, shows_path: bool) -> str:
    location = match.location
    if shows_path:  # `path:line` is the form that editors and terminals open
        location = f"{match.path}:{location.removeprefix('line ')}"
    prefix = f"{match.score:6.3f}  {escape_unprintable(location)}:"
    if match.end_line > match.line:
        body = escape_unprintable(match.text.expandtabs(4), keep="\n")
        return f"{prefix}\n{textwrap.indent(body, ' ' * 8)}"
    return f"{prefix} {escape_unprintable(' '.join(match.text.split()))}"
