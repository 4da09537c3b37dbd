"""Stages, verifies and uploads a model, a Sunstone head or kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.utils import validate_repo_id

from ..building.kernel import get_cached_build
from ..checkpoints.loading import load
from ..engine import SHIPPED
from ..files.atomic import StrPath
from ..files.parameters import format_parameter
from ..sunstone_head import SunstoneHead
from . import cards, kernel_builds, probe, staging
from .hub import Destination, Hub, PublishError, connect, list_files
from .verification import check_in_clean_process

_KERNEL_BRANCH = f"v{kernel_builds.VERSION}"
_TEXT_ENCODER_DIRECTORY = "text_encoder"


@dataclass(frozen=True)
class Upload:
    """The result of an upload. After a dry run, only `files` is set."""

    files: dict[str, int]
    url: str | None = None
    commit: str | None = None
    private: bool | None = None


@dataclass
class _StagedUpload:
    """A temporary directory and the repo that it is uploaded to. `hub` is None in a dry run."""

    directory: Path
    destination: Destination
    public: bool
    hub: Hub | None

    def pin_kernels(self, encoder: Path, kernel_repo: str) -> None:
        validate_repo_id(kernel_repo)
        staging.pin_kernels(
            encoder, kernel_repo, self._get_kernel_commit(self.hub, kernel_repo) if self.hub else "0" * 40
        )

    def _get_kernel_commit(self, hub: Hub, kernel_repo: str) -> str:
        kernels = Destination(kernel_repo, "kernel", _KERNEL_BRANCH)
        private = hub.is_private(kernels)
        if private is None or (commit := hub.get_head_commit(kernels)) is None:
            raise ValueError(f"{kernel_repo} has no kernels on the branch {_KERNEL_BRANCH}: run `grt upload kernels`")
        model_private = hub.is_private(self.destination)
        if private and (self.public if model_private is None else not model_private):
            raise ValueError(f"{kernel_repo} is private, so users of the public model could not get its kernels")
        return commit

    def publish(self, description: str, replaces: Sequence[str]) -> Upload:
        files = list_files(self.directory)
        if self.hub is None:
            return Upload(files)
        return Upload(
            files, *self.hub.publish(self.directory, self.destination, f"Upload {description}", self.public, replaces)
        )


@contextmanager
def _stage_upload(
    destination: Destination, public: bool, dry_run: bool, token: str | None = None
) -> Iterator[_StagedUpload]:
    validate_repo_id(destination.repo_id)
    if "/" not in destination.repo_id:
        raise ValueError(f"repo_id must have the form OWNER/NAME, got {destination.repo_id!r}")
    with (
        nullcontext() if dry_run else connect(token) as hub,
        TemporaryDirectory(prefix="grt-upload-") as temporary_directory,
    ):
        yield _StagedUpload(Path(temporary_directory), destination, public, hub)


def upload_model(
    folder: StrPath | None, repo_id: str, *, kernel_repo: str | None = None, public: bool = False, dry_run: bool = False
) -> Upload:
    """Publish the encoder in `folder`, or the shipped one if `folder` is None."""
    source = _require_directory(SHIPPED if folder is None or folder == "shipped" else folder)
    with _stage_upload(Destination(repo_id), public, dry_run) as staged_upload:
        _stage_encoder(source, staged_upload.directory, staged_upload, kernel_repo)
        cards.write_encoder_card(source, staged_upload.directory, repo_id)
        check_in_clean_process({"encoder": staged_upload.directory}, {"encoder": _compute_reference_vectors(source)})
        # Delete stale tokenizer files and shards, which would be loaded with the new files.
        return staged_upload.publish("model", replaces=[*staging.WEIGHTS, *staging.SETTINGS, *staging.TOKENIZER])


def upload_head(
    folder: StrPath,
    repo_id: str,
    *,
    kernel_repo: str | None = None,
    public: bool = False,
    dry_run: bool = False,
    token: str | None = None,
) -> Upload:
    """Publish a Sunstone head with its code, and its text encoder if it has one."""
    source = _require_directory(folder)
    with _stage_upload(Destination(repo_id), public, dry_run, token) as staged_upload:
        head = SunstoneHead.from_pretrained(source)
        names = staging.glob_files(source, [*staging.SETTINGS, *staging.WEIGHTS, *staging.NOTICES])
        staging.copy_files(source, names, staged_upload.directory)
        staging.copy_files(SHIPPED, ["sunstone_head.py"], staged_upload.directory)
        cards.write_head_card(source, staged_upload.directory, repo_id)
        staged_directories = {"head": staged_upload.directory}
        expected = {"head": probe.compute_head_vectors(head)}
        if head.text_encoder is not None:
            staged_directories["encoder"] = staged_upload.directory / _TEXT_ENCODER_DIRECTORY
            _stage_encoder(head.text_encoder, staged_directories["encoder"], staged_upload, kernel_repo)
            expected["encoder"] = _compute_reference_vectors(head.text_encoder)
        elif kernel_repo:
            raise ValueError(
                f"{format_parameter('kernel_repo')} requires a GRT text encoder, but the head in {source} has none"
            )
        check_in_clean_process(staged_directories, expected)
        return staged_upload.publish("Sunstone head", replaces=[f"{_TEXT_ENCODER_DIRECTORY}/*"])


def push_head(head: SunstoneHead, repo_id: str, private: bool, token: str | None) -> str | None:
    """Implement `SunstoneHead.push_to_hub`. A `repo_id` without an owner refers to the user's own namespace."""
    if "/" not in repo_id:
        with connect(token) as hub:
            repo_id = f"{hub.user}/{repo_id}"
    with TemporaryDirectory(prefix="grt-head-") as directory:
        head.save_pretrained(directory)
        return upload_head(directory, repo_id, public=not private, token=token).url


def upload_kernels(
    repo_id: str,
    *,
    build: StrPath | None = None,
    local_builds: Sequence[str] = (),
    public: bool = False,
    dry_run: bool = False,
) -> Upload:
    """Publish kernel-builder's output, or local builds of the backends in `local_builds`. Other variants are kept."""
    with _stage_upload(Destination(repo_id, "kernel", _KERNEL_BRANCH), public, dry_run) as staged_upload:
        variants = [get_cached_build(backend) for backend in local_builds]
        if build or not variants:
            variants += kernel_builds.find_variants(Path(build) if build else None)
        for variant in variants:
            kernel_builds.stage_variant(variant, staged_upload.directory)
        card = cards.create_kernel_card(repo_id, kernel_builds.VERSION)
        card.save(staged_upload.directory / "README.md")
        upload = staged_upload.publish("kernels", replaces=[f"build/{variant.name}/*" for variant in variants])

        # The Hub shows the card of the branch main, where kernel-builder puts it too.
        card_upload = replace(
            staged_upload,
            directory=staged_upload.directory / "main",
            destination=replace(staged_upload.destination, branch="main"),
        )
        card.save(card_upload.directory / "README.md")
        try:
            card_upload.publish("card", replaces=[])
        except PublishError as error:
            cause = error.__cause__ if isinstance(error.__cause__, PublishError) else error
            raise PublishError(f"the kernels are published, but not their card on main: {cause}") from error
        return upload


def _require_directory(directory: StrPath) -> Path:
    if not Path(directory).is_dir():
        raise FileNotFoundError(f"{directory} is not a directory")
    return Path(directory)


def _stage_encoder(
    source: Path, staging_directory: Path, staged_upload: _StagedUpload, kernel_repo: str | None
) -> None:
    staging.copy_files(source, staging.list_model_files(source), staging_directory)
    if kernel_repo:
        staged_upload.pin_kernels(staging_directory, kernel_repo)


def _compute_reference_vectors(directory: Path) -> list[list[float]]:
    return probe.compute_encoder_vectors(load(directory, precision="float32", **probe.get_encoder_options()))
