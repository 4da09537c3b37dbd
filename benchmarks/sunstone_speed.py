"""Sunstone's speed: state extraction compared with unmodified transformers, and queries over a large index.

python benchmarks/sunstone_speed.py PHOTOS WORK     # as for sunstone_quality.py
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import torch
from timing import measure_seconds

import grt
from grt.sunstone import Backbone, PhotoIndex, Store, TrainOptions, extract, read_states, train
from grt.sunstone.fitting import select_training_photos
from grt.sunstone.photos import open_photo
from grt.sunstone_head import View


def compare_speed(
    name: str, item_count: int, candidate: Callable[[], Any], *baselines: Callable[[], Any], rounds: int = 5
) -> None:
    """Check that the results agree, then time the functions in alternation, so that load changes affect all."""
    states = candidate()
    for baseline in baselines:
        assert (baseline() - states).norm() < 0.02 * states.norm()
    times = zip(
        *([measure_seconds(function) for function in (candidate, *baselines)] for _ in range(rounds)), strict=True
    )
    candidate_seconds, *baseline_seconds = map(median, times)
    print(
        f"{name}: {item_count / candidate_seconds:.1f}/s; baseline "
        + ", ".join(f"{item_count / t:.1f}/s ({t / candidate_seconds:.2f}x)" for t in baseline_seconds)
    )


def benchmark_text_states(store: Store, texts: list[str], dtype: str) -> None:
    backbone = Backbone(store.config, dtype)
    model = backbone.model
    inputs = backbone.prepare_text_inputs(texts)
    layer = model.config.get_text_config().num_hidden_layers * 2 // 3
    config = replace(store.config, text_views=(View(layer, "last"),))
    last = torch.arange(len(texts)), inputs["attention_mask"].sum(1) - 1

    def make_baseline(module: Any) -> Callable[[], Any]:
        return lambda: module(**inputs, output_hidden_states=True, use_cache=False).hidden_states[layer][last].float()

    name = f"texts at layer {layer}, {dtype} (baseline: with logits, without)"
    compare_speed(
        name,
        len(texts),
        lambda: read_states(model, inputs, config),
        make_baseline(model),
        make_baseline(model.base_model),
    )


def benchmark_image_states(store: Store) -> None:
    backbone = Backbone(store.config, store.dtype)
    baseline = Backbone(store.config, store.dtype, processor=backbone.processor)
    baseline.model.set_attn_implementation({"vision_config": "sdpa"})
    images = [open_photo(store.photo_directory / photo.path) for photo in store.list_photos()[:2]]
    name = f"photos, {store.dtype} (baseline: SDPA in the vision tower)"
    compare_speed(
        name,
        len(images),
        lambda: backbone.compute_image_states(images),
        lambda: baseline.compute_image_states(images),
        rounds=3,
    )


def benchmark_queries(store: Store, head: grt.SunstoneHead, texts: list[str], vector_count: int) -> None:
    """Time queries on a real index that is extended to `vector_count` rows with noisy copies of its vectors."""
    index = PhotoIndex(store.directory, head)
    rows = torch.arange(vector_count) % len(index.photos)
    noisy = index.vectors[rows] + 0.01 * torch.randn(vector_count, index.vectors.shape[1])
    index.photos = [index.photos[row] for row in rows.tolist()]
    index.vectors = torch.nn.functional.normalize(noisy)
    index.search("warm up")
    times = [1000 * measure_seconds(partial(index.search, text)) for text in texts]
    side = "backbone" if head.text_encoder is None else "GRT"
    print(
        f"query, {vector_count:,} vectors, {side}: "
        f"median {median(times):.1f} ms, 95th {quantiles(times, n=20)[-1]:.1f} ms"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--vectors", type=int, default=100_000)
    args = parser.parse_args()
    store = extract(args.photos, args.work_directory / "states")
    photos = select_training_photos(store)[:100]
    texts = [photo.texts[0] for photo in photos]
    print(f"{torch.get_num_threads()} threads")
    for dtype in dict.fromkeys(["float32", store.dtype]):
        benchmark_text_states(store, texts[:32], dtype)
    benchmark_image_states(store)
    with TemporaryDirectory() as directory:
        train(store, TrainOptions(text_encoder=grt.load()), photos).save_pretrained(directory)
        benchmark_queries(store, grt.SunstoneHead.from_pretrained(directory), texts, args.vectors)
    benchmark_queries(store, train(store, photos=photos), texts[:40], args.vectors)


if __name__ == "__main__":
    main()
