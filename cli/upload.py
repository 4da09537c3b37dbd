"""`grt upload model | head | kernels`."""

import argparse
from pathlib import Path


def register(commands: argparse._SubParsersAction) -> None:
    upload = commands.add_parser("upload", help="publish a model, a Sunstone head or kernels on the Hugging Face Hub")
    subcommands = upload.add_subparsers(dest="kind", metavar="KIND", required=True)
    model = subcommands.add_parser("model", help="an encoder, with the code that loads it")
    model.add_argument("directory", nargs="?", help="a checkpoint (default: the one that ships with grt)")
    head = subcommands.add_parser("head", help="a Sunstone head, with its text encoder if it has one")
    head.add_argument("directory")
    kernels = subcommands.add_parser("kernels", help="built kernels, to the branch v1 of a kernel repo")
    kernels.add_argument("--build", metavar="DIRECTORY", help="kernel-builder's output (default: in the kernel's tree)")
    kernels.add_argument(
        "--local-build",
        action="append",
        default=[],
        metavar="BACKEND",
        help="a local build for cpu, cuda or xpu, which may not load on other machines; may be repeated",
    )
    for parser in (model, head):
        parser.add_argument("--kernel-repo", metavar="REPO_ID", help="pin the encoder to this repo's current kernels")
    for parser in (model, head, kernels):
        parser.add_argument("repo_id", help="OWNER/NAME")
        parser.add_argument("--public", action="store_true", help="make a new repo public (default: private)")
        parser.add_argument("--dry-run", action="store_true", help="check and list the files, without uploading")
    upload.set_defaults(run=_run_upload, parameter_flags={"local_builds": "--local-build"})


def _run_upload(args: argparse.Namespace) -> None:
    if args.kind == "model" and args.directory is None and Path(args.repo_id, "config.json").exists():
        raise ValueError(f"{args.repo_id} is a checkpoint's directory: pass the repo id after it")

    from ..publishing.uploads import upload_head, upload_kernels, upload_model

    options = {"public": args.public, "dry_run": args.dry_run}
    if args.kind == "kernels":
        result = upload_kernels(args.repo_id, build=args.build, local_builds=args.local_build, **options)
    else:
        upload = upload_model if args.kind == "model" else upload_head
        result = upload(args.directory, args.repo_id, kernel_repo=args.kernel_repo, **options)
    for name, size in result.files.items():
        print(f"{size:>14,}  {name}")
    print(f"{sum(result.files.values()):>14,}  bytes in {len(result.files)} files")
    if args.dry_run:
        print("Dry run: nothing was uploaded.")
    else:
        print(f"CommitResult in a {'private' if result.private else 'public'} repo: {result.url}")
        if args.public and result.private:
            print("The repo already existed, and stays private: its settings page can make it public.")
