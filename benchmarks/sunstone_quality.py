"""Retrieval quality of each Sunstone recipe, on a directory of photos whose metadata marks a `test` split.

python benchmarks/sunstone_quality.py PHOTOS WORK [--only trained grt uncaptioned]     # WORK keeps the states
"""

import argparse
import shutil
import time
from pathlib import Path

import grt
from grt.sunstone import Store, TrainOptions, build_index, evaluate, extract, train
from grt.sunstone.fitting import select_training_photos

PARTS = ("trained", "grt", "uncaptioned")


def compute_mean_recall(recalls: dict[str, dict[int, float]]) -> float:
    return (recalls["image_to_text"][1] + recalls["text_to_image"][1]) / 2


def print_row(name: str, head: grt.SunstoneHead, store: Store, note: str = "") -> float:
    recalls = evaluate(head, store)
    cells = [" / ".join(f"{100 * value:.1f}" for value in by_rank.values()) for by_rank in recalls.values()]
    views = " ".join(map(str, head.config.text_views or head.config.image_views))
    print(f"| {name} | {views} | {' | '.join(cells)} | {100 * compute_mean_recall(recalls):.1f} | {note} |", flush=True)
    return compute_mean_recall(recalls)


def benchmark_recipes(store: Store, photo_count: int, parts: list[str]) -> None:
    photos = select_training_photos(store)[:photo_count]
    means = {}
    recipes = {name: TrainOptions(name) for name in (["cosine", "v1"] if "trained" in parts else []) + ["default"]}
    if "grt" in parts:
        recipes["default, GRT text side"] = TrainOptions(text_encoder=grt.load())
    for name, options in recipes.items():
        start = time.process_time()
        head = train(store, options, photos)
        means[name] = print_row(f"{len(photos):,} | {name}", head, store, f"{time.process_time() - start:.0f} s")
    for recipe, baseline in (("default", "v1"), ("default, GRT text side", "default")):
        if recipe in means and baseline in means:
            print(f"mean R@1 of {recipe} over {baseline}: {means[recipe] / means[baseline]:.2f}")


def benchmark_uncaptioned(store: Store, work_directory: Path) -> None:
    """Index a copy of the test photos without captions, then evaluate its head on their real captions."""
    directory = work_directory / "uncaptioned"
    test_digests = {photo.digest for photo in store.list_captioned_photos() if photo.is_test}
    directory.mkdir(exist_ok=True)
    for photo in store.list_photos():
        if (
            photo.digest in test_digests
            and not (copy := directory / f"{photo.digest}{Path(photo.path).suffix}").exists()
        ):
            shutil.copyfile(store.photo_directory / photo.path, copy)
    print_row("0 | `index` with no captions", build_index(directory).head, store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[300, 2000], help="training photos")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    store = extract(args.photos, args.work_directory / "states")
    print("| photos | head | layers | image to text | text to image | the same, all captions | mean R@1 | CPU time |")
    if {"trained", "grt"} & set(args.only):
        for photo_count in args.sizes:
            benchmark_recipes(store, photo_count, args.only)
    if "uncaptioned" in args.only:
        benchmark_uncaptioned(store, args.work_directory)


if __name__ == "__main__":
    main()
