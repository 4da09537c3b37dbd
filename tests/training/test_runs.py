"""Behaviour shared by all training commands: resuming, divergence, outputs and multiple processes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import grt
from grt.training.runs import TrainingRun


def raise_interrupt(model):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("command", "options", "interrupt_step", "stage"),
    [
        ("finetune", "--epochs 1.5 --optimizer pairadam", 18, "finetune"),
        ("published", "--steps 10", 20, "sts"),
        ("pretrain", "--steps 11 --accumulation 2", 19, "pretrain"),
    ],
)
def test_interrupted_run_resumes_to_identical_weights(
    run_cli, commands, call_before_step, read_weights, command, options, interrupt_step, stage
):
    line = f"{commands[command]} {options} --checkpoint-steps 4"
    run_cli(f"{line} -o uninterrupted")
    call_before_step(interrupt_step, raise_interrupt)
    run_cli(f"{line} -o out", 130)
    assert not Path("out").exists()

    # Simulate a kill while the newest checkpoint was being written.
    older, newer = sorted(Path("out.partial", stage).glob("checkpoint-*"), key=lambda path: int(path.name[11:]))
    (newer / "trainer_state.json").write_text('{"global')
    assert f"{stage}: resuming after step {older.name[11:]}\n" in run_cli(f"{line} -o out").err
    torch.testing.assert_close(read_weights("out"), read_weights("uninterrupted"), rtol=0, atol=0)
    assert not Path("out.partial").exists()


def test_changed_settings_neither_resume_nor_discard_run(run_cli, commands, call_before_step):
    line = f"{commands['finetune']} --steps 3 --checkpoint-steps 1 -o out"
    call_before_step(3, raise_interrupt)
    run_cli(line, 130)
    assert "unfinished run with other seed" in run_cli(f"{line} --seed 1", 1).err
    with FileLock("out.partial/lock"):
        assert "another process" in run_cli(f"{line} --overwrite", 1).err
    assert Path("out.partial/finetune/checkpoint-2").is_dir()
    assert "resuming" not in run_cli(f"{line} --seed 1 --overwrite").err


@pytest.mark.parametrize("record", ["", "null", '{"format'])
def test_corrupt_run_record_restarts_run(tmp_path, record):
    run = TrainingRun(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt), run.open_run({"seed": 1}):
        (run.directory / "finetune" / "checkpoint-1").mkdir(parents=True)
        raise KeyboardInterrupt
    (run.directory / "run.json").write_text(record)
    with run.open_run({"seed": 1}):
        assert not (run.directory / "finetune").exists()
    assert not any(tmp_path.iterdir())


def test_preserves_user_directory_in_work_directory(tmp_path):
    run = TrainingRun(tmp_path / "out")
    with run.open_run({}):
        (run.directory / "finetune" / "checkpoint-1").mkdir(parents=True)
        shutil.copytree(run.directory / "finetune", run.directory / "backup")
    assert [entry.name for entry in run.directory.iterdir()] == ["backup"]


def test_full_disk_error_names_cause_and_path(run_cli, commands, limit_file_size):
    with limit_file_size(4000):
        output = run_cli(f"{commands['finetune']} --steps 1 -o out", 1)
    assert re.search(r"grt: error: cannot write \S*out\.partial\S*: File too large\n$", output.err)


def test_never_overwrites_input_model_or_data(run_cli, commands, training_data):
    shutil.copytree(training_data / "encoder", "k")
    for name in ("pairs.jsonl", "texts.txt", "triplets.jsonl"):
        shutil.copy(training_data / name, "k")
    shutil.copytree("k", "out.partial/finetune/checkpoint-1")
    before = {file: file.read_bytes() for file in Path().rglob("*.*") if file.is_file()}
    for line in [
        *(re.sub(rf"{re.escape(str(training_data))}/(?=\w+\.)", "k/", line) + " -o k" for line in commands.values()),
        f"{commands['finetune']} --model k -o k",
        f"{commands['finetune']} --validation k/pairs.jsonl -o k",
        f"{commands['finetune']} --model out.partial/finetune/checkpoint-1 -o out",
        f"{commands['pretrain']} --tokenizer k -o k",
        f"{commands['distill']} --teacher k -o k",
        "convert k -o ./k/",
    ]:
        assert "the input" in run_cli(f"{line} --overwrite", 1).err, line
    assert {file: file.read_bytes() for file in Path().rglob("*.*") if file.is_file()} == before


def corrupt_loss(model):
    model.transformers_model.final_norm.scale.data.fill_(torch.nan)


def corrupt_gradient(model):
    model.transformers_model.final_norm.scale.register_hook(lambda gradient: gradient + torch.inf)


def corrupt_unused_token(model):
    model.transformers_model.embedding.phase_angles.data[2] = torch.nan


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [(corrupt_loss, "loss is nan"), (corrupt_gradient, "gradient"), (corrupt_unused_token, "weights")],
)
def test_divergence_stops_run_and_keeps_good_checkpoint(run_cli, commands, call_before_step, corrupt, cause):
    call_before_step(4, corrupt)
    message = run_cli(f"{commands['finetune']} --steps 6 --checkpoint-steps 2 -o out", 1).err.splitlines()[-1]
    assert cause in message and message.endswith("checkpoint-2")
    assert all(weight.isfinite().all() for weight in grt.load(message.split()[-1]).parameters())
    assert not Path("out").exists()


def test_replaces_output_only_with_overwrite(run_cli, commands):
    Path("out").mkdir()
    Path("out/config.json").write_text("user content")
    Path("out/model.safetensors").touch()
    for line in commands.values():
        assert "already exists" in run_cli(f"{line} -o out", 1).err
    assert Path("out/config.json").read_text() == "user content"
    Path("out/notes.txt").write_text("user content")
    run_cli(f"{commands['finetune']} --steps 1 -o out --overwrite")
    assert Path("out/notes.txt").read_text() == "user content"
    assert grt.load("out").encode("q1x").shape == (32,)


def test_never_replaces_unrelated_directories(tmp_path):
    for name in ("data", "out.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="not a model directory"):
        TrainingRun(tmp_path / "data", overwrite=True)
    with (
        pytest.raises(FileExistsError, match="unexpected file"),
        TrainingRun(tmp_path / "out", overwrite=True).open_run({}),
    ):
        pass
    assert len(list(tmp_path.glob("*/notes.txt"))) == 2


@pytest.mark.parametrize("option", ["--batch-size 0", "--learning-rate nan", "--epochs -1", "--seed -1"])
def test_rejects_invalid_settings(run_cli, commands, option):
    assert (
        f"{option.split()[0][2:].replace('-', ' ')} must be"
        in run_cli(f"{commands['finetune']} {option} -o out", 1).err
    )


@pytest.mark.parametrize("command", ["distill", "pretrain"])
def test_fused_and_pytorch_ops_reach_same_loss(run_cli, commands, read_reports, monkeypatch, command):
    for mode in ("require", "off"):
        monkeypatch.setenv("GRT_KERNELS", mode)
        run_cli(f"{commands[command]} --steps 60 --checkpoint-steps 15 -o {mode}")
    fused, plain = ([report["loss"] for report in read_reports(mode)[1:]] for mode in ("require", "off"))
    assert fused[-1] < 0.8 * fused[0]
    assert fused == pytest.approx(plain, rel=1e-3)  # the card has four digits


@pytest.mark.slow
def test_successful_command_prints_no_library_output(commands, training_data, tmp_path):
    lines = [f"{commands[name]} --steps 2 --checkpoint-steps 1 -o {name}" for name in commands]
    lines += [
        f"evaluate {training_data}/pairs.jsonl --model {training_data}/teacher",
        f"similarity q1x a1x --model {training_data}/teacher",
    ]
    script = "import sys\nfrom grt.cli import main\nsys.exit(any(main(line.split()) for line in sys.argv[1:]))"
    environment = os.environ | {"TQDM_DELAY": "0"}
    result = subprocess.run(
        [sys.executable, "-c", script, *lines], capture_output=True, text=True, cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert not re.search(r"(?i)warning|deprecat|\[transformers\]|it/s|%\||leaked|site-packages", result.stderr)


@pytest.mark.slow
def test_two_processes_match_one_process(run_cli, commands, training_data, read_weights, tmp_path):
    lines = {name: f"{commands[name]} --steps 8 --checkpoint-steps 4" for name in ("distill", "finetune", "pretrain")}
    lines["distill"] += " --mixer-stages 0"  # which leaves a weight with no gradient
    lines["distill"] += (
        " --learning-rate 2e-3"  # its couplings use three times this rate, similar to the other commands
    )
    lines["labels"] = f"finetune {training_data}/topics --model {training_data}/encoder --steps 8 --batch-size 16"
    lines["few-shot"] = lines["labels"].replace("/topics", "/topics/test.jsonl")
    script = tmp_path / "several.py"
    script.write_text(
        "import sys\nfrom grt.cli import main\nsys.exit(any(main(line.split()) for line in sys.argv[1:]))"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [f"{line} -o two-{name}" for name, line in lines.items()]
    result = subprocess.run([*torchrun, "--nproc-per-node=2", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Saved ") == len(lines)
    for name, line in lines.items():
        run_cli(f"{line} -o one-{name}")
        torch.testing.assert_close(read_weights(f"two-{name}"), read_weights(f"one-{name}"), rtol=0, atol=1e-4)
