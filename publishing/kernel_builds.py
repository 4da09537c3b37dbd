"""Finds built kernel variants, and stages those whose files match their digests."""

from pathlib import Path

from ..building.kernel import TREE, read_verified_metadata
from ..files.parameters import format_parameter
from .staging import copy_files

VERSION = 1


def find_variants(directory: Path | None) -> list[Path]:
    """List the built variants in `directory` or, by default, in kernel-builder's output directories."""
    for build_directory in [directory / "build", directory] if directory else [TREE / "result", TREE / "build"]:
        if variants := [file.parent for file in sorted(build_directory.glob("[!.]*/metadata.json"))]:
            return variants
    raise FileNotFoundError(
        f"there are no built kernels in {directory or TREE}: pass kernel-builder's output as "
        f"{format_parameter('build')}, "
        "or publish a local build, which may not load on other machines, "
        f"with {format_parameter('local_builds', ['cpu'])}"
    )


def stage_variant(variant: Path, staging_directory: Path) -> None:
    """Copy `variant` to `staging_directory/build`, and verify the copy's digest and version."""
    files = (file.relative_to(variant) for file in variant.rglob("*") if file.is_file())
    names = [str(file) for file in files if not any(part.startswith((".", "__pycache__")) for part in file.parts)]
    staged_variant = staging_directory / "build" / variant.name
    copy_files(variant, names, staged_variant)
    try:
        if (version := read_verified_metadata(staged_variant).version) != VERSION:
            raise ValueError(f"expected version {VERSION}, got {version}")
    except ValueError as error:
        raise ValueError(f"the build {variant.name} cannot be published: {error}") from None
