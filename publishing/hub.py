"""Uploads a staged directory to the Hub as one commit, and rolls back on failure."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token, set_client_factory
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import _http, hf_raise_for_status, httpx

TIMEOUT = 120.0  # seconds without a response; huggingface_hub's default is no timeout
# Uploads of large files wrap their cause in a RuntimeError.
_HUB_ERRORS = (httpx.HTTPError, OSError, RuntimeError, ValueError)


class PublishError(OSError):
    """The Hub rejected a request, or was unreachable."""


@dataclass(frozen=True)
class Destination:
    repo_id: str
    repo_type: str = "model"
    branch: str = "main"


class CommitResult(NamedTuple):
    url: str
    commit: str
    private: bool


def list_files(directory: Path) -> dict[str, int]:
    """Map the repo path of each file under `directory` to its size in bytes."""
    files = sorted(filter(Path.is_file, directory.rglob("*")))
    return {file.relative_to(directory).as_posix(): file.stat().st_size for file in files}


class Hub:
    """An authenticated Hub client. Create it with `connect`."""

    def __init__(self, token: str) -> None:
        self.api = HfApi(token=token)
        self.user: str = self.api.whoami()["name"]

    def is_private(self, destination: Destination) -> bool | None:
        """Return whether the repo is private, or None if it does not exist."""
        with _translate_hub_errors(f"look up {destination.repo_id}"):
            try:
                return bool(self.api.repo_info(destination.repo_id, repo_type=destination.repo_type).private)
            except RepositoryNotFoundError:
                return None

    def get_head_commit(self, destination: Destination) -> str | None:
        """Return the latest commit id of the branch, or None if the branch does not exist."""
        with _translate_hub_errors(f"list the branches of {destination.repo_id}"):
            branches = self.api.list_repo_refs(destination.repo_id, repo_type=destination.repo_type).branches
        return next((branch.target_commit for branch in branches if branch.name == destination.branch), None)

    def publish(
        self, directory: Path, destination: Destination, message: str, public: bool, replaces: Sequence[str]
    ) -> CommitResult:
        """Commit `directory`. The same commit deletes other existing files that match a pattern in `replaces`."""
        private = self.is_private(destination)
        is_new_repo = private is None
        if is_new_repo:
            hint = (
                "; the Hub lets only approved accounts create kernel repos" if destination.repo_type == "kernel" else ""
            )
            with _translate_hub_errors(f"create {destination.repo_id}", forbidden_hint=hint):
                self.api.create_repo(destination.repo_id, repo_type=destination.repo_type, private=not public)
        is_new_branch = False
        parent = None
        try:
            if (parent := self.get_head_commit(destination)) is None:
                with _translate_hub_errors(f"create the branch {destination.branch} of {destination.repo_id}"):
                    self.api.create_branch(
                        destination.repo_id, repo_type=destination.repo_type, branch=destination.branch
                    )
                is_new_branch = True
                parent = self.get_head_commit(destination)
            with _translate_hub_errors(f"upload to {destination.repo_id}"):
                commit = self._commit(directory, destination, message, parent, replaces)
        except PublishError as error:
            raise PublishError(
                f"{error}. {self._roll_back(destination, parent, is_new_repo, is_new_branch)}"
            ) from error
        except KeyboardInterrupt:
            self._roll_back(destination, parent, is_new_repo, is_new_branch)
            raise
        return CommitResult(commit.commit_url, commit.oid, not public if private is None else private)

    def _commit(
        self, directory: Path, destination: Destination, message: str, parent: str | None, replaces: Sequence[str]
    ) -> CommitInfo:
        files = list_files(directory)
        existing_files = self.api.list_repo_files(destination.repo_id, repo_type=destination.repo_type, revision=parent)
        outdated = [
            name
            for name in existing_files
            if name not in files and any(fnmatchcase(name, pattern) for pattern in replaces)
        ]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, directory / name) for name in files),
            *(CommitOperationDelete(name) for name in outdated),
        ]
        # Not upload_folder, which may split its work into several commits.
        return self.api.create_commit(
            destination.repo_id,
            operations,
            commit_message=message,
            repo_type=destination.repo_type,
            revision=destination.branch,
            parent_commit=parent,
        )

    def _roll_back(self, destination: Destination, parent: str | None, is_new_repo: bool, is_new_branch: bool) -> str:
        """Delete the empty repo or branch that this upload created. Return a description of the repo's state."""
        try:
            if (
                parent is not None and (head := self.get_head_commit(destination)) != parent
            ):  # a lost response, or a concurrent commit
                return f"The repo has a new commit, {head}. Run the command again to ensure that it has your files."
            if is_new_repo:
                self.api.delete_repo(destination.repo_id, repo_type=destination.repo_type)
            elif is_new_branch:
                self.api.delete_branch(destination.repo_id, repo_type=destination.repo_type, branch=destination.branch)
        except _HUB_ERRORS:
            leftover_note = (
                f", and an empty {'repo' if is_new_repo else 'branch'} may remain"
                if is_new_repo or is_new_branch
                else ""
            )
            return f"The repo has all of the new files or none{leftover_note}: run the command again."
        return "Nothing was published."


@contextmanager
def connect(token: str | None = None) -> Iterator[Hub]:
    token = token or get_token()
    if not token:
        raise PublishError("no Hugging Face token was found: run `hf auth login`, or set HF_TOKEN to a write token")
    # huggingface_hub recreates its client after a connection error, so install the hooks in the factory. Wrap the
    # current factory, which may configure a proxy. It has no public getter.
    make_client = _http._GLOBAL_CLIENT_FACTORY

    def make_hooked_client() -> httpx.Client:
        client = make_client()
        client.event_hooks["request"].append(_set_default_timeout)
        client.event_hooks["response"].append(_raise_if_validation_is_unavailable)
        return client

    set_client_factory(make_hooked_client)
    try:
        with _translate_hub_errors("log in"):  # otherwise an invalid token is reported as a missing repo
            hub = Hub(token)
        yield hub
    finally:
        set_client_factory(make_client)


def _set_default_timeout(request: httpx.Request) -> None:
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: seconds or TIMEOUT for phase, seconds in timeouts.items()}


def _raise_if_validation_is_unavailable(response: httpx.Response) -> None:
    """Raise on a gateway's HTML error page, which huggingface_hub would parse as JSON before checking the status."""
    if response.url.path.endswith("/validate-yaml") and response.status_code > httpx.codes.BAD_REQUEST:
        response.read()
        hf_raise_for_status(response)


@contextmanager
def _translate_hub_errors(action: str, forbidden_hint: str = "") -> Iterator[None]:
    try:
        yield
    except _HUB_ERRORS as error:
        raise PublishError(f"could not {action}: {_describe_error(error, forbidden_hint)}") from error


def _describe_error(error: BaseException, forbidden_hint: str) -> str:
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        server_message = f'{status} "{error.server_message or error.response.reason_phrase}"'
        if status == 401:
            return f"the Hub does not accept the token ({server_message}); run `hf auth login`, or correct HF_TOKEN"
        if status == 403:
            return (
                f"the Hub denied access ({server_message}); the token needs write access to that name{forbidden_hint}"
            )
        if status == 429:
            return f"the Hub's rate limit was reached ({server_message}); try again later"
        return f"the Hub returned {server_message}"
    if isinstance(error, httpx.TransportError):
        return f"the connection to the Hub failed ({str(error) or type(error).__name__})"
    return (
        _describe_error(error.__cause__, forbidden_hint)
        if isinstance(error, RuntimeError) and error.__cause__
        else str(error)
    )
