"""`grt similarity`: print the cosines of sentences to the first one."""

import argparse

from .arguments import add_model_option, parse_text
from .terminal import escape_unprintable


def register(commands: argparse._SubParsersAction) -> None:
    similarity = commands.add_parser("similarity", help="compare a sentence with others")
    similarity.add_argument("first", type=parse_text, help="the sentence to compare with")
    similarity.add_argument(
        "others", nargs="+", type=parse_text, metavar="other", help="each is printed with its cosine to the first"
    )
    add_model_option(similarity)
    similarity.set_defaults(run=_run_similarity)


def _run_similarity(args: argparse.Namespace) -> None:
    from ..corpus.encoders import open_encoder

    # Initializing a GPU takes far longer than encoding a few sentences on the CPU.
    vectors = open_encoder(args.model, device="cpu").encode([args.first, *args.others])
    for cosine, text in zip((vectors[1:] @ vectors[0]).tolist(), args.others, strict=True):
        print(f"{cosine:6.3f}  {escape_unprintable(text)}")
