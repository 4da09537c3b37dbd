"""The check on a directory to which a model is saved. It imports no torch."""

from pathlib import Path

from ..files.outputs import OUTPUT_HINT, Inputs, StrPath, check_output, is_absent_or_empty

# transformers would load these together with a new model's files, which never include them.
_STALE_MODEL_FILES = ("adapter_config.json", "added_tokens.json", "special_tokens_map.json")


def check_model_output(path: StrPath, overwrite: bool = False, inputs: Inputs = ()) -> None:
    """Run `check_output`, and raise if `path` holds anything but a model, whose generic file names could clash."""
    check_output(path, overwrite, inputs)
    path = Path(path)
    if path.resolve() == Path.cwd():
        raise FileExistsError(f"{path} is the current directory. Use a new directory for the model")
    is_model = (path / "config.json").exists() and any(path.glob("*.safetensors"))
    if not is_absent_or_empty(path) and not is_model:
        raise FileExistsError(f"{path} is not a model directory, so it cannot be overwritten. {OUTPUT_HINT}")
    if (path / ".git").exists():
        raise FileExistsError(f"{path} is a git repository, so it cannot be overwritten. {OUTPUT_HINT}")
    for stale_file in filter(Path.exists, map(path.joinpath, _STALE_MODEL_FILES)):
        raise FileExistsError(f"{stale_file} would be loaded with the new model. Move it, or use a different path")
