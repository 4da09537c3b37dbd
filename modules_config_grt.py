"""The sentence-transformers config files that `save_pretrained` writes beside a model.

Without modules.json, sentence-transformers applies mean pooling and skips the head, which gives different vectors.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.utils import cached_file

if TYPE_CHECKING:  # transformers copies every file that is named in a relative import, even one that never runs
    from .pooling_circular import CircularPooling  # noqa: F401
    from .transformer_grt import GRTTransformer  # noqa: F401

_POOLING_FILE = "1_Pooling/config.json"
_MODEL_FILE = "config_sentence_transformers.json"
_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "transformer_grt.GRTTransformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "pooling_circular.CircularPooling"},
]
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def read_modules_config(path_or_id: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's pooling settings and prompts, by output file name. `options` are `from_pretrained`'s."""
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}

    def read_json(file_name: str) -> Any:
        return json.loads(Path(cached_file(path_or_id, file_name, **hub_options)).read_bytes())

    files = {}
    try:
        modules = read_json("modules.json")
        if modules[1:] and modules[1]["type"].endswith(".CircularPooling"):
            files[_POOLING_FILE] = read_json(f"{modules[1]['path']}/config.json")
        files[_MODEL_FILE] = read_json(_MODEL_FILE)
    except (OSError, ValueError, LookupError):  # transformers needs none of these files
        pass
    return files


def has_grt_modules_config(directory: Path) -> bool:
    """Return whether `directory` already holds a GRT with sentence-transformers settings, which a save must keep."""
    try:
        model_type = json.loads((directory / "config.json").read_bytes()).get("model_type")
    except (OSError, ValueError):
        return False
    return model_type == "grt" and (directory / "modules.json").exists()


def write_modules_config(directory: Path, hidden_size: int, source_files: dict[str, Any]) -> None:
    """Write modules.json and the pooling config. `source_files` is the result of `read_modules_config`."""
    files = {_POOLING_FILE: {"embedding_dimension": hidden_size}, **source_files, "modules.json": _MODULES}
    for file_name, content in files.items():
        path = directory / file_name
        # If sentence-transformers is the caller, it has just written its current prompts.
        if file_name != _MODEL_FILE or not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(content, indent=2))
