"""Measure the time and memory of `grt similarity` as a whole process. It needs Linux or macOS, and no extra.

python benchmarks/start_up.py [--model PATH_OR_ID]
"""

import argparse
import resource
import statistics
import subprocess
import sys
import timeit
from functools import partial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="shipped")
    args = parser.parse_args()
    texts = "A man plays a guitar.", "Someone is making music."
    command = [sys.executable, "-m", "grt", "similarity", "--model", args.model, *texts]
    durations = timeit.repeat(
        partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), repeat=9, number=1
    )
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    median = statistics.median(durations)
    print(f"{median:.2f} s (the median of 9 runs; the best {min(durations):.2f}), {peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
