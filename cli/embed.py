"""`grt embed`: write a vector for each row of a file."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from ..files.errors import translate_write_errors
from .arguments import TABLE_HELP, add_corpus_options, parse_positive_int
from .terminal import escape_unprintable


def register(commands: argparse._SubParsersAction) -> None:
    embed = commands.add_parser("embed", help="write a vector for each row of a file")
    embed.add_argument("file", help=f"{TABLE_HELP}; - is standard input")
    embed.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="a .npy or .parquet file")
    embed.add_argument("--dim", type=parse_positive_int, help="keep the first DIM values, rescaled to unit length")
    embed.add_argument("--overwrite", action="store_true", help="replace OUT, or unfinished work on other input")
    embed.add_argument(
        "--format", choices=["txt", "csv", "tsv", "jsonl", "parquet"], help="of standard input (default: txt)"
    )
    add_corpus_options(embed)
    embed.set_defaults(run=_run_embed)


def _run_embed(args: argparse.Namespace) -> None:
    from ..corpus.distributed import get_local_device
    from ..corpus.embedding import check_vectors_output, describe_truncation, write_vectors
    from ..corpus.encoders import open_encoder
    from ..corpus.source import Corpus

    reads_stdin = args.file == "-"
    if args.format and not reads_stdin:
        raise ValueError(f"--format applies only to standard input: the suffix of {args.file} selects its format")
    check_vectors_output(args.output, args.overwrite, [args.model] if reads_stdin else [args.model, args.file])
    with _spool_stdin(args.format or "txt") if reads_stdin else nullcontext(args.file) as path:
        corpus = Corpus(path, args.column, args.encoding)
        stats = corpus.compute_stats()  # rejects bad input before a model is loaded
        encoder = open_encoder(args.model, args.device or get_local_device(), args.batch_size)
        result = write_vectors(encoder, corpus, args.output, args.dim, args.overwrite, not args.quiet)
    if result:
        row_count, dimension = result.shape
        empty_note = f" ({stats.empty_row_count:,} of the rows had no text)" if stats.empty_row_count else ""
        print(f"Wrote {row_count:,} vectors of width {dimension} to {escape_unprintable(args.output)}{empty_note}")
        if result.truncated_count:
            print(describe_truncation(result.truncated_count, encoder))


@contextmanager
def _spool_stdin(suffix: str) -> Iterator[Path]:
    """Copy standard input to a private temporary file, because a corpus is read more than once."""
    from ..corpus.distributed import get_world_size

    if sys.stdin is None or get_world_size() > 1:
        raise ValueError("standard input is closed, or shared by the processes of a launcher: pass a file")
    with TemporaryDirectory(prefix="grt-") as directory:
        path = Path(directory, f"stdin.{suffix}")
        with translate_write_errors(path), path.open("wb") as stream:
            shutil.copyfileobj(sys.stdin.buffer, stream)
        try:
            yield path
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), "standard input")) from error
