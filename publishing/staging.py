"""The allow-list of checkpoint files to publish. No other file is uploaded."""

import json
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
SETTINGS = ("config.json", "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
NOTICES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_KERNEL_LOADER_FILE = "ops_kernel.py"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{path.parent} has no {path.name}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def glob_files(directory: Path, patterns: Iterable[str]) -> list[str]:
    return [
        file.relative_to(directory).as_posix()
        for pattern in patterns
        for file in directory.glob(pattern)
        if file.is_file()
    ]


def list_model_files(directory: Path) -> list[str]:
    """List the files that are needed to load the encoder in `directory`, and its license files."""
    config = read_json(directory / "config.json")
    if config.get("model_type") != "grt":
        hint = ": use `grt upload head`" if config.get("model_type") == "sunstone_head" else ""
        raise ValueError(f"{directory} is not a GRT checkpoint{hint}")
    if "auto_map" not in config or not (directory / "modules.json").exists():
        raise ValueError(f"{directory} is not an encoder with remote code: run `grt convert` on it")
    for kind, patterns in (("weights in safetensors", WEIGHTS), ("tokenizer", ("tokenizer.*", "vocab.*"))):
        if not glob_files(directory, patterns):
            raise FileNotFoundError(f"{directory} has no {kind}")

    modules = read_json(directory / "modules.json")
    subdirectories = [_check_relative_path(module["path"], directory) for module in modules if module["path"]]
    custom_types = [module["type"] for module in modules if not module["type"].startswith("sentence_transformers.")]
    entry_files = [reference.rpartition(".")[0] + ".py" for reference in [*config["auto_map"].values(), *custom_types]]

    def list_imports(name: str) -> list[str]:
        if not (directory / _check_relative_path(name, directory)).is_file():
            raise FileNotFoundError(
                f"{directory} is missing the code file {name}: `grt convert` writes a complete directory"
            )
        return [f"{module}.py" for module in get_relative_imports(directory / name)]

    module_files = [
        f"{subdirectory}/{name}" for subdirectory in subdirectories for name in ("config.json", "model.safetensors")
    ]
    return glob_files(directory, [*WEIGHTS, *SETTINGS, *TOKENIZER, *NOTICES, *module_files]) + find_reachable(
        entry_files, list_imports
    )


def find_reachable(start: Iterable[str], get_neighbors: Callable[[str], Iterable[str]]) -> list[str]:
    visited = list(dict.fromkeys(start))
    for name in visited:  # breadth-first: the list grows during iteration
        visited += sorted(set(get_neighbors(name)) - set(visited))
    return visited


def copy_files(source: Path, names: Iterable[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def pin_kernels(staging_directory: Path, repo_id: str, commit: str) -> None:
    """Write the kernel repo and commit into the staged model code, so that fine-tuned copies keep the pin."""
    loader = staging_directory / _KERNEL_LOADER_FILE
    code = loader.read_text(encoding="utf-8") if loader.exists() else ""
    for name, value in (("KERNEL_REPO", repo_id), ("KERNEL_REVISION", commit)):
        code, count = re.subn(rf"^({name}: str \| None = ).*$", rf'\1"{value}"', code, flags=re.MULTILINE)
        if count != 1:
            raise ValueError(f"the model's {_KERNEL_LOADER_FILE} does not set {name}: `grt convert` updates its code")
    loader.write_text(code, encoding="utf-8")


def _check_relative_path(name: str, directory: Path) -> str:
    parts = PurePosixPath(name).parts
    if not all(re.fullmatch(r"\w[\w.-]*", part) for part in parts):
        raise ValueError(f"the settings in {directory} name {name!r}, which is hidden or outside that directory")
    return name
