"""Compare `grt embed` with `Encoder.encode` on a million lines. Also measure peak memory, resumption and start-up.

python benchmarks/embed.py DIRECTORY     # DIRECTORY contains .txt or .txt.gz files, one text a line
"""

import argparse
import filecmp
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from grt.corpus.source import CHUNK_ROWS
from grt.files.tables import open_table

# A child inherits the peak memory of the process that forked it, so a small intermediate process measures it.
_MEASURE_SCRIPT = """import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))"""


def write_inputs(data_directory: Path, work_directory: Path, line_count: int, max_length: int) -> list[str]:
    rows = (row for file in sorted(data_directory.glob("*.txt*")) for row in open_table(file).iter_rows())
    texts = [text for _, (text,) in rows if len(text) <= max_length]
    random.Random(0).shuffle(texts)
    texts = (texts * -(-line_count // len(texts)))[:line_count]
    (work_directory / "large.txt").write_text("\n".join(texts), encoding="utf-8")
    (work_directory / "tenth.txt").write_text("\n".join(texts[: line_count // 10]), encoding="utf-8")
    return texts


def build_command(file: Path, output: Path) -> list[str]:
    return [sys.executable, "-m", "grt", "embed", str(file), "-o", str(output), "--quiet", "--device", "cpu"]


def measure_embed(file: Path, expected_status: int = 0) -> tuple[float, float]:
    return measure_process(build_command(file, file.with_suffix(".npy")), expected_status)


def measure_process(arguments: list[str], expected_status: int = 0) -> tuple[float, float]:
    """Return the process's wall time in seconds, start-up included, and its peak memory in MiB."""
    run = subprocess.run([sys.executable, "-c", _MEASURE_SCRIPT, *arguments], stdout=subprocess.PIPE)
    assert run.returncode == expected_status
    seconds, memory = map(float, run.stdout.split())
    return seconds, memory / (2**20 if sys.platform == "darwin" else 2**10)


def benchmark_speed(work_directory: Path, texts: list[str], sample_size: int) -> None:
    import numpy as np

    import grt

    model = grt.Encoder()
    sample = texts[:sample_size]
    model.encode(sample[:1000])

    def time_encode() -> float:
        start = time.perf_counter()
        model.encode(sample)
        return time.perf_counter() - start

    before = time_encode()
    seconds, memory = measure_embed(work_directory / "large.txt")
    encode_rate = 2 * len(sample) / (before + time_encode())
    _, small_memory = measure_embed(work_directory / "tenth.txt")
    stored = np.load(work_directory / "large.npy", mmap_mode="r")
    np.testing.assert_array_equal(stored[::997], model.encode(texts[::997]))
    print(model.status())
    print(f"encode, {len(sample):,} lines in memory, before and after: {encode_rate:,.0f} lines/s")
    rate = len(texts) / seconds
    print(f"grt embed, {len(texts):,} lines: {seconds:.1f} s, {rate:,.0f} lines/s, {rate / encode_rate:.0%} of encode")
    print(f"peak memory: {memory:.0f} MiB, {memory / small_memory:.0%} of the {small_memory:.0f} MiB for a tenth")


def check_resume(work_directory: Path, row_count: int) -> None:
    file = work_directory / "large.txt"
    output = work_directory / "resumed.npy"
    if not file.with_suffix(".npy").exists():
        measure_embed(file)
    halfway_marker = work_directory / "resumed.npy.partial" / "done" / str(row_count // 2 // CHUNK_ROWS * CHUNK_ROWS)
    with subprocess.Popen(build_command(file, output)) as process:
        while process.poll() is None and not halfway_marker.exists():
            time.sleep(0.01)
        process.kill()
    assert halfway_marker.exists() and not output.exists(), "the run ended before it could be killed: increase --lines"
    subprocess.run(build_command(file, output), check=True, stdout=subprocess.DEVNULL)
    is_identical = filecmp.cmp(output, file.with_suffix(".npy"), shallow=False)
    assert is_identical, "the resumed run wrote different bytes"
    print(f"{row_count:,} lines, killed halfway_marker and resumed: the is_identical bytes")


def benchmark_long_line(work_directory: Path) -> None:
    (work_directory / "line.txt").write_text("word " * 20_000_000)
    seconds, memory = measure_embed(work_directory / "line.txt", expected_status=1)
    print(f"one 100 MB line: rejected in {seconds:.2f} s, with {memory:.0f} MiB")


def benchmark_start_up() -> None:
    runs = [measure_process([sys.executable, "-m", "grt", "similarity", "A man sings.", "It rains."]) for _ in range(9)]
    seconds, memory = sorted(runs)[len(runs) // 2]
    print(f"grt similarity as a whole process, median of {len(runs)}: {seconds:.2f} s, {memory:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--max-length", type=int, default=60, help="omit lines with more characters")
    parser.add_argument("--sample", type=int, default=100_000, help="lines on which encode is timed")
    parser.add_argument("--only", choices=["speed", "resume"])
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        work_directory = Path(name)
        texts = write_inputs(args.data_directory, work_directory, args.lines, args.max_length)
        if args.only != "resume":
            benchmark_speed(work_directory, texts, args.sample)
            benchmark_long_line(work_directory)
            benchmark_start_up()
        if args.only != "speed":
            check_resume(work_directory, args.lines)


if __name__ == "__main__":
    main()
