"""`grt cache`."""

import argparse
import os
from typing import TYPE_CHECKING

from .search import add_cache_option
from .terminal import escape_unprintable

if TYPE_CHECKING:
    from ..corpus.search.storage import IndexInfo

_MAX_LISTED_ROOTS = 3


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "cache",
        help="list or clear the indexes of grt search",
        description="An index contains a copy of the searched text. The next search rebuilds one that was cleared.",
    )
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list", help="default: list")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="only the indexes that cover these, or parts of them")
    add_cache_option(parser)
    parser.set_defaults(run=_run_cache)


def _run_cache(args: argparse.Namespace) -> None:
    from ..corpus.search.pruning import have_overlap
    from ..corpus.search.storage import delete_index, delete_obsolete_formats, get_index_root, list_indexes

    index_root = get_index_root(args.cache)
    # A path may be deleted, so it is compared both as a file and as a directory.
    paths = [os.path.realpath(path).rstrip(os.sep) + suffix for path in args.paths for suffix in ("", os.sep)]
    indexes = [info for info in list_indexes(index_root) if not paths or have_overlap(paths, info.roots)]
    total_size = sum(info.size for info in indexes)
    for info in indexes:
        print(_format_index(info))
        if args.action == "clear":
            delete_index(info.directory)
    if args.action == "clear":
        delete_obsolete_formats(index_root)
    prefix = "cleared " if args.action == "clear" else ""
    noun = "index" if len(indexes) == 1 else "indexes"
    print(f"{prefix}{len(indexes):,} {noun}, {total_size / 1e6:,.1f} MB, in {escape_unprintable(index_root)}")


def _format_index(info: IndexInfo) -> str:
    fingerprint = info.directory.name.partition("-")[2]
    roots = ", ".join(info.roots[:_MAX_LISTED_ROOTS]) or "unknown paths"
    if len(info.roots) > _MAX_LISTED_ROOTS:
        roots += f" and {len(info.roots) - _MAX_LISTED_ROOTS:,} more"
    return f"{info.size / 1e6:9,.1f} MB  model {fingerprint[:8]}  {escape_unprintable(roots)}"
