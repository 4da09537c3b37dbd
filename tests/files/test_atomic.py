import errno
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from grt.checkpoints.model_output import check_model_output
from grt.engine import SHIPPED
from grt.files.atomic import atomic_directory, atomic_file, check_output, move_to_output
from grt.files.cache import VectorCache

posix_only = pytest.mark.skipif(os.name == "nt", reason="POSIX links, permissions and limits")


@pytest.fixture(params=["file", "directory"])
def write_output(request):
    def write(path, text, overwrite=False, fail=False):
        with (atomic_file if request.param == "file" else atomic_directory)(path, overwrite) as temporary_path:
            (temporary_path / "file" if temporary_path.is_dir() else temporary_path).write_text(text)
            if fail:
                raise RuntimeError

    return write


def read_all_files(directory):
    return [file.read_text() for file in directory.rglob("*") if file.is_file()]


def test_output_is_replaced_only_with_overwrite(tmp_path, write_output):
    write_output(tmp_path / "new" / "out", "first")
    with pytest.raises(FileExistsError, match="`overwrite=True`"):
        write_output(tmp_path / "new" / "out", "second")
    assert read_all_files(tmp_path) == ["first"]
    write_output(tmp_path / "new" / "out", "second", overwrite=True)
    assert read_all_files(tmp_path) == ["second"]


def test_failure_keeps_old_output_and_leaves_no_temporary_files(tmp_path, write_output):
    write_output(tmp_path / "out", "first")
    with pytest.raises(RuntimeError):
        write_output(tmp_path / "out", "second", overwrite=True, fail=True)
    assert read_all_files(tmp_path) == ["first"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def make_model(directory):
    directory.mkdir()
    for name in ("config.json", "model.safetensors"):
        (directory / name).write_text("old")


def test_directory_keeps_files_that_are_not_replaced(tmp_path):
    make_model(tmp_path / "out")
    for name in ("train.csv", "notes/plan.md", "old/part.json"):
        (tmp_path / "out" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "out" / name).write_text("user data")
    with atomic_directory(tmp_path / "out", overwrite=True, discard=["old/**"]) as temporary_path:
        (temporary_path / "config.json").write_text("new")
    actual = {file.name: file.is_file() and file.read_text() for file in (tmp_path / "out").rglob("*")}
    unchanged = {"model.safetensors": "old", "train.csv": "user data", "notes": False, "plan.md": "user data"}
    assert actual == {"config.json": "new", **unchanged}


@pytest.mark.parametrize("failing_call_index", range(4))
def test_directory_is_restored_if_rename_fails(tmp_path, monkeypatch, failing_call_index):
    make_model(tmp_path / "out")
    call_indices, replace = iter(range(99)), Path.replace

    def replace_or_fail(source, target):
        if next(call_indices) == failing_call_index:
            raise OSError(errno.EIO, "failed")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(OSError, match="failed"), atomic_directory(tmp_path / "out", overwrite=True) as temporary_path:
        for name in ("config.json", "model.safetensors"):
            (temporary_path / name).write_text("new")
    assert read_all_files(tmp_path) == ["old", "old"]


def test_rejects_current_directory_as_model_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileExistsError, match="current directory"):
        check_model_output(".", overwrite=True)


@posix_only
@pytest.mark.parametrize(
    ("output", "input_name"),
    [
        ("k", "k"),
        ("k", "./k/../k/"),
        ("link", "k"),
        ("k", "link"),
        ("k", "k/train.csv"),
        ("k", "linked.csv"),
        ("k", "snapshot"),
        ("k/train.csv", "linked.csv"),
        ("linked.csv", "k/train.csv"),
        ("hard.csv", "k/train.csv"),
        ("k/model.safetensors", "k"),
        ("k/model.safetensors", "snapshot"),
        ("weights.onnx", "link"),
    ],
)
def test_rejects_output_that_overlaps_input(tmp_path, monkeypatch, output, input_name):
    monkeypatch.chdir(tmp_path)
    make_model(Path("k"))
    Path("k/train.csv").touch()
    Path("link").symlink_to("k")
    Path("linked.csv").symlink_to("k/train.csv")
    Path("hard.csv").hardlink_to("k/train.csv")
    Path("weights.onnx").symlink_to("k/model.safetensors")
    Path("snapshot").mkdir()
    Path("snapshot/model.safetensors").symlink_to("../k/model.safetensors")
    check_output(output, True, ["owner/name"])
    with pytest.raises(FileExistsError, match="the input"):
        check_output(output, True, ["owner/name", input_name])


@pytest.mark.parametrize("name", [None, "shipped"])
def test_shipped_checkpoint_is_protected_as_input(name):
    with pytest.raises(FileExistsError, match="part of the input"):
        check_output(SHIPPED / "model.safetensors", True, [name])


def test_allows_export_inside_model_directory(tmp_path):
    make_model(tmp_path / "k")
    for text in ("first", "second"):
        with atomic_file(tmp_path / "k" / "model.onnx", True, [tmp_path / "k"]) as temporary_path:
            temporary_path.write_text(text)
    assert sorted(read_all_files(tmp_path)) == ["old", "old", "second"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["thesis.tex"], "not a model directory"),
        (["config.json", "app.js"], "not a model directory"),
        (["config.json", "model.safetensors", ".git"], "git repository"),
        (["config.json", "model.safetensors", "adapter_config.json"], "would be loaded with the new model"),
    ],
)
def test_model_output_overwrites_only_model_directory(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).write_text(name)
    with pytest.raises(FileExistsError, match=cause):
        check_model_output(tmp_path, overwrite=True)


@posix_only
def test_new_outputs_follow_umask_and_replaced_outputs_keep_mode(tmp_path, write_output):
    (tmp_path / "default").touch()
    with atomic_directory(tmp_path / "model") as directory, atomic_file(tmp_path / "vectors") as file:
        for path in (directory / "weights", file):
            path.touch(0o600)
    assert len({(tmp_path / name).stat().st_mode for name in ("default", "model/weights", "vectors")}) == 1
    write_output(tmp_path / "out", "first")
    (tmp_path / "out").chmod(0o700)
    write_output(tmp_path / "out", "second", overwrite=True)
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


@posix_only
def test_symlink_target_is_written_and_keeps_mode(tmp_path, write_output):
    write_output(tmp_path / "target", "first")
    (file,) = filter(Path.is_file, tmp_path.rglob("*"))
    file.chmod(0o600)
    (tmp_path / "link").symlink_to("target")
    write_output(tmp_path / "link", "second", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("second", 0o600)


@posix_only
def test_rejects_fifo_and_symlink_loop(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in ("pipe", "loop"):
        with pytest.raises(OSError, match="not a regular file"):
            check_output(tmp_path / name, overwrite=True)


def test_move_to_output_copies_if_hard_link_fails(tmp_path, monkeypatch):
    def fail_to_link(*_):
        raise OSError(errno.EXDEV, "cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", fail_to_link)
    (tmp_path / "finished").write_text("vectors")
    move_to_output(tmp_path / "finished", tmp_path / "out")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out", "vectors")]


def save_with_torch(path, values):
    torch = pytest.importorskip("torch")
    torch.save(torch.from_numpy(values), path)


@pytest.mark.parametrize(
    "save",
    [
        lambda path, values: path.write_bytes(values.tobytes()),
        lambda path, values: values.tofile(path),
        lambda path, values: save_file({"values": values}, path),
        save_with_torch,
    ],
    ids=["python", "numpy", "safetensors", "torch"],
)
def test_full_disk_error_names_output_path(tmp_path, limit_file_size, save):
    make_model(tmp_path / "out")
    with (
        pytest.raises(OSError, match="File too large") as raised,
        limit_file_size(100_000),
        atomic_directory(tmp_path / "out", overwrite=True) as temporary_path,
        atomic_directory(temporary_path) as inner,
    ):
        save(inner / "model.safetensors", np.zeros(1_000_000))
    assert str(raised.value).startswith(f"cannot write {tmp_path / 'out'}: ")
    assert read_all_files(tmp_path) == ["old", "old"]


def test_read_error_keeps_input_path(tmp_path):
    with pytest.raises(PermissionError, match="secret"), atomic_file(tmp_path / "out"):
        raise PermissionError(errno.EACCES, "Permission denied", "secret")


def test_rejects_unwritable_output_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot write .*out\.npy: \w"):
        check_output(tmp_path / "file" / "new" / "out.npy")
    with pytest.raises(OSError, match=r"cannot write .*cache: .*`cache`"):
        VectorCache(tmp_path / "file" / "cache").get("key", pytest.fail)


@given(st.integers(0, 200), st.integers(1, 200), st.booleans())
def test_cache_entry_is_recomputed_only_if_corrupt(tmp_path_factory, start, length, truncate):
    cache, vectors = VectorCache(tmp_path_factory.mktemp("cache")), np.full((10, 4), 0.3, np.float16)
    cache.get("key", lambda: vectors)
    np.testing.assert_array_equal(cache.get("key", pytest.fail), vectors, strict=True)
    (file,) = cache.directory.iterdir()
    original = file.read_bytes()
    file.write_bytes(original[:start] if truncate else original[:start] + bytes(length) + original[start + length :])
    if file.read_bytes() != original:
        np.testing.assert_array_equal(cache.get("key", lambda: 2 * vectors), 2 * vectors)
