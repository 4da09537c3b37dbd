"""Checkpoints from the Hugging Face Hub. A cached one stays usable when the Hub does not respond or an update fails."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects, httpx

logger = logging.getLogger("grt")

_CHECKPOINT_PATTERNS = ["*.json", "model*.safetensors"]
# Seconds to wait for a response. The wait is short if a cached snapshot can be used instead.
_CACHED_TIMEOUT = 5.0
_UNCACHED_TIMEOUT = 20.0


class HubUnavailableError(OSError):
    """The Hub is unreachable, did not respond in time, or failed during a download."""


def get_snapshot(repo_id: str, revision: str | None = None) -> Path | None:
    """Return the directory of the current snapshot, or of the cached one if the update fails.

    Returns None if the repository holds no GRT.
    """
    try:
        return update_snapshot(repo_id, revision)
    except OSError as error:
        find_cached = partial(snapshot_download, repo_id, revision=revision, local_files_only=True)
        with suppress(LocalEntryNotFoundError):
            if not _is_grt(Path(find_cached(allow_patterns="config.json"), "config.json")):
                return None
            directory = Path(find_cached(allow_patterns=_CHECKPOINT_PATTERNS))
            logger.info("Using the cached snapshot of %s: %s", repo_id, error)
            return directory
        raise OSError(f"{repo_id} is not a local directory, and did not load from the Hub: {error}") from error


def update_snapshot(
    repo_id: str,
    revision: str | None = None,
    *,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Path | None:
    """Download a GRT's JSON files and weights, but never its code, and return their directory in the cache.

    For any other model, downloads config.json at most and returns None. Raises `HubUnavailableError`, or
    `HfHubHTTPError` if the Hub rejects the request.
    """
    cache_path = None if cache_dir is None else Path(cache_dir)
    cached_config = try_to_load_from_cache(repo_id, "config.json", cache_path, revision)
    download = partial(hf_hub_download, repo_id, token=token, cache_dir=cache_path)
    with _translate_network_errors():
        timeout = _CACHED_TIMEOUT if cached_config else _UNCACHED_TIMEOUT
        info = model_info(repo_id, revision=revision, token=token, timeout=timeout)
        file_names = [sibling.rfilename for sibling in info.siblings or ()]
        if "config.json" not in file_names:
            return None
        config_path = Path(download("config.json", revision=info.sha))
        if not _is_grt(config_path):
            return None
        for file_name in filter_repo_objects(file_names, allow_patterns=_CHECKPOINT_PATTERNS):
            download(file_name, revision=info.sha)
        # A download by branch name points the cache's branch at the new commit, so it must come last.
        if cached_config != os.fspath(config_path):
            download("config.json", revision=revision)
    return config_path.parent


@contextmanager
def _translate_network_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, httpx.HTTPError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise
        raise HubUnavailableError(f"{type(error).__name__}: {error}") from error


def _is_grt(config_path: Path) -> bool:
    with suppress(FileNotFoundError, ValueError):
        config = json.loads(config_path.read_bytes())
        return isinstance(config, dict) and config.get("model_type") == "grt"
    return False
