"""`grt export onnx`."""

import argparse

from .arguments import add_model_option


def register(commands: argparse._SubParsersAction) -> None:
    export = commands.add_parser("export", help="write the encoder for another runtime")
    export.add_argument("format", choices=["onnx"])
    export.add_argument("-o", "--output", required=True, metavar="FILE", help="NAME.tokenizer.json is also written")
    export.add_argument("--overwrite", action="store_true", help="replace those files if they exist")
    add_model_option(export)
    export.set_defaults(run=_run_export, extra="onnx")


def _run_export(args: argparse.Namespace) -> None:
    from ..files.atomic import check_output

    check_output(args.output, args.overwrite, inputs=[args.model])

    from ..checkpoints.onnx_export import export_onnx, get_tokenizer_path

    check_output(tokenizer_path := get_tokenizer_path(args.output), args.overwrite)

    from ..checkpoints.loading import load

    model = load(args.model, device="cpu")
    max_error = export_onnx(model, args.output, overwrite=args.overwrite)
    print(f"Wrote {args.output} and {tokenizer_path}. The largest difference from PyTorch is {max_error:.1e}.")
