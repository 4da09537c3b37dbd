"""Write copies of a checkpoint that each have one component disabled, without retraining, for `grt evaluate`.

python benchmarks/ablations.py OUTPUT_DIRECTORY [--model PATH]
"""

import argparse
import json
import shutil
from pathlib import Path

from safetensors.numpy import load_file, save_file

from grt.engine import SHIPPED

# The tensors that are zeroed, and the config keys that are changed.
ABLATIONS: dict[str, tuple[list[str], dict[str, float]]] = {
    "no-pair-rows": (["pair_turns.row_steps"], {}),
    "no-repeat-rows": (["repeat_turns.angles"], {}),
    "no-place-rows": (["place_turns.angles"], {}),
    "no-mlp": (["head.contract.weight"], {}),
    "no-exact-words": ([], {"exact_word_share": 0.0}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--model", type=Path, default=SHIPPED)
    args = parser.parse_args()
    weights = load_file(args.model / "model.safetensors")
    config = json.loads((args.model / "config.json").read_text())
    for name, (zeroed, changed) in ABLATIONS.items():
        copy = args.output_directory / name
        shutil.copytree(args.model / "1_Pooling", copy / "1_Pooling")
        for file in args.model.glob("*.json"):
            shutil.copy(file, copy)
        save_file(weights | {key: 0 * weights[key] for key in zeroed}, copy / "model.safetensors", {"format": "pt"})
        (copy / "config.json").write_text(json.dumps(config | changed))


if __name__ == "__main__":
    main()
