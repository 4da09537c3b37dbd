"""`grt serve`."""

import argparse
import os
import re
from pathlib import Path

from .arguments import add_device_option, add_model_option

_ORIGIN_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("serve", help="serve embeddings over HTTP, in OpenAI's and TEI's protocols")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1; a non-loopback one needs an API key")
    parser.add_argument("--port", type=_parse_port, default=8000, help="default: 8000; 0 selects a free port")
    access = parser.add_mutually_exclusive_group()
    access.add_argument("--api-key", metavar="KEY", help="default: GRT_API_KEY, which other users cannot see")
    access.add_argument("--no-api-key", action="store_true", help="accept any client that can reach the address")
    parser.add_argument(
        "--cors-origin",
        action="append",
        default=[],
        type=_parse_origin,
        metavar="ORIGIN",
        help="allow web pages from this origin, such as http://localhost:5173; may be repeated (default: none)",
    )
    add_model_option(parser)
    add_device_option(parser)
    parser.set_defaults(run=_run_serve, extra="serve")


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _parse_origin(text: str) -> str:
    """Normalize an origin to the form that browsers send: lower case, with no default port and no final slash."""
    if text == "*":
        return text
    if not (match := _ORIGIN_PATTERN.fullmatch(text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin: expected SCHEME://HOST[:PORT], or * for any")
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def _resolve_api_key(args: argparse.Namespace) -> str | None:
    key = None if args.no_api_key else os.environ.get("GRT_API_KEY") if args.api_key is None else args.api_key
    if key is None:
        return None
    # An empty key usually comes from an unset shell variable, and must not disable authentication.
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise ValueError("the API key must be printable ASCII, and not empty")
    return key


def _get_model_name(model: str | None) -> str:
    """Return the name that clients see. It omits a local directory's parent path."""
    if model in (None, "shipped"):
        return "grt"
    return Path(model).resolve().name if Path(model).exists() else model


def _run_serve(args: argparse.Namespace) -> None:
    from ..corpus.encoders import open_encoder
    from ..server.app import LOOPBACK_HOSTS, create_app
    from ..server.listener import NonLoopbackAddressError, create_listener, run_server

    api_key = _resolve_api_key(args)
    loopback_only = not (api_key or args.no_api_key)
    try:
        listener = create_listener(args.host, args.port, loopback_only)
    except NonLoopbackAddressError as error:
        raise ValueError(f"{error}: set an API key in GRT_API_KEY, or pass --no-api-key to accept any client") from None
    with listener:
        address, port, *_ = listener.getsockname()
        host = f"[{address}]" if ":" in address else address
        model_name = _get_model_name(args.model)
        app = create_app(
            open_encoder(args.model, args.device),
            model_name,
            api_key=api_key,
            allowed_hosts=[*LOOPBACK_HOSTS, host] if loopback_only else None,
            cors_origins=args.cors_origin,
        )
        run_server(app, listener, lambda: print(f"Serving {model_name} at http://{host}:{port}/v1", flush=True))
