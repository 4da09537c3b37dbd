"""Plot overall quality against speed, from the JSON of speed.py and of `grt evaluate --reference`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from timing import PEER

# Each panel's column in the speed table, and its axis label.
PANELS = {
    "sentences": "sentences a second",
    "paragraphs": "paragraphs a second",
    "one at a time": "single sentences a second",
}
# For each row of the speed table: its model's name in the quality file, its colour and its marker.
POINTS = {
    "GRT, engine": ("shipped", "C0", "o"),
    "GRT, SentenceTransformer with the kernel": ("shipped", "C0", "s"),
    "all-MiniLM-L6-v2, ONNX int8": (PEER, "C1", "o"),
    "all-MiniLM-L6-v2, PyTorch": (PEER, "C1", "s"),
    "granite-embedding-small-english-r2, PyTorch": ("ibm-granite/granite-embedding-small-english-r2", "C4", "s"),
    "potion-retrieval-32M, Model2Vec": ("minishlab/potion-retrieval-32M", "C2", "^"),
    "potion-base-8M, Model2Vec": ("minishlab/potion-base-8M", "C3", "^"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("speed_json", "quality_json", "output"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    speed, quality = (json.loads(path.read_text()) for path in (args.speed_json, args.quality_json))

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, len(PANELS), figsize=(10, 3.6), layout="constrained", sharey=True)
    for panel, (workload, label) in zip(panels, PANELS.items(), strict=True):
        for row, (model, colour, marker) in POINTS.items():
            if row in speed and model in quality:
                score = 100 * quality[model]["share of reference"]["overall"]
                panel.scatter(speed[row][workload], score, s=60, c=colour, marker=marker, label=row)
        panel.set(xlabel=label, xscale="log", xmargin=0.1, ymargin=0.2)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("overall score, % of MiniLM's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(args.output, metadata={"Date": None} if args.output.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
