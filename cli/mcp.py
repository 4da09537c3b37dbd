"""`grt mcp`."""

import argparse
from contextlib import closing
from functools import partial

from .search import add_search_options, get_searcher_options


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "mcp",
        help="serve search to agents over the Model Context Protocol",
        description="Serves the tool `search` over standard input and output. It reads only the given paths.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="directories, documents or tables")
    add_search_options(parser)
    parser.set_defaults(run=_run_server, extra="mcp")


def _run_server(args: argparse.Namespace) -> None:
    from ..corpus.encoders import open_encoder
    from ..corpus.search.live import LiveSearcher
    from ..corpus.search.mcp_server import create_server
    from ..corpus.search.searcher import KEYWORD_WEIGHT

    load_encoder = partial(open_encoder, args.model, args.device, args.batch_size)
    keyword_weight = KEYWORD_WEIGHT if args.keyword_weight is None else args.keyword_weight
    with closing(LiveSearcher(load_encoder, args.paths, keyword_weight, **get_searcher_options(args))) as searcher:
        create_server(searcher).run("stdio")
