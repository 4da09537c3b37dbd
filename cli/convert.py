"""`grt convert`: rewrite a checkpoint for sentence-transformers."""

import argparse


def register(commands: argparse._SubParsersAction) -> None:
    convert = commands.add_parser("convert", help="make a published or causal checkpoint load in sentence-transformers")
    convert.add_argument("source", metavar="PATH_OR_ID", help="such as MatterWaveAI/grt-30m-embedding")
    convert.add_argument("-o", "--output", required=True, metavar="DIRECTORY")
    convert.add_argument("--revision", help="a branch, tag or commit of the Hub repo")
    convert.add_argument("--overwrite", action="store_true", help="replace an existing output")
    convert.set_defaults(run=_run_convert)


def _run_convert(args: argparse.Namespace) -> None:
    from ..checkpoints.conversion import convert

    convert(args.source, args.output, args.overwrite, args.revision)
    print(f"Saved {args.output}. Load it with SentenceTransformer({args.output!r}, trust_remote_code=True).")
