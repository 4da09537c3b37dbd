"""Time the published 508-step schedule on the GRT-30M shape, from a causal checkpoint with random weights.

python benchmarks/training_speed.py DATA [OPTIONS OF grt finetune]

DATA contains nli/triplets.jsonl.gz and stsb/{train,validation}.*. The time is the whole command's.
"""

import argparse
import os
import resource
from pathlib import Path
from tempfile import TemporaryDirectory

from training_quality import run_finetune
from transformers import AutoTokenizer, set_seed

import grt
from grt.training.settings import PUBLISHED_TOKENIZER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", default=PUBLISHED_TOKENIZER, help="the vocabulary size stays GRT-30M's")
    args, options = parser.parse_known_args()
    os.environ["GRT_KERNELS"] = "require"
    with TemporaryDirectory() as work_directory:
        initial_model = Path(work_directory, "causal")
        data = [args.data / "nli/triplets.jsonl.gz", args.data / "stsb"]
        set_seed(0)
        grt.GRTForCausalLM(grt.GRTConfig()).save_pretrained(initial_model)
        AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(initial_model)
        elapsed = run_finetune(
            initial_model, "--recipe", "published", *data, "-o", Path(work_directory, "encoder"), *options
        )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{elapsed:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 2**20:.1f} GB peak memory"
    )


if __name__ == "__main__":
    main()
