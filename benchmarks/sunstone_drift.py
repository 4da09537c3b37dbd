"""Measures the recall that heads trained on float32 states lose when the backbone's language model has 4-bit weights.

python benchmarks/sunstone_drift.py PHOTOS WORK     # as for sunstone_quality.py

Both runtimes share the vision tower's output, computed once. 4-bit runtimes commonly leave it unquantized too.
"""

import argparse
from collections.abc import Sequence
from copy import deepcopy
from itertools import batched
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file, save_file
from sunstone_quality import compute_mean_recall
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.modeling_outputs import BaseModelOutputWithPooling

from grt.files.atomic import atomic_file
from grt.sunstone import Backbone, ReadOptions, Store, TrainOptions, evaluate, extract, read_states, train
from grt.sunstone.extraction import open_update, read_texts
from grt.sunstone.fitting import load_pairs, select_training_photos
from grt.sunstone.photos import Image, open_photo
from grt.sunstone.store import CaptionedPhoto

GROUP_SIZE = 64
CALIBRATION_PHOTO_COUNT = 200


def quantize_to_4_bits(language_model: nn.Module) -> None:
    """Quantize as MLX does: each group of 64 weights to 16 evenly spaced levels between its minimum and maximum."""
    for module in language_model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            groups = module.weight.float().view(-1, GROUP_SIZE)
            minimum, maximum = groups.aminmax(dim=1, keepdim=True)
            step = ((maximum - minimum) / 15).clamp(min=1e-12)
            module.weight.copy_((((groups - minimum) / step).round() * step + minimum).view_as(module.weight))


def load_vision_outputs(store: Store, photos: Sequence[CaptionedPhoto], cache: Path) -> dict[str, Tensor]:
    outputs = load_file(cache) if cache.exists() else {}
    backbone = Backbone(store.config, store.dtype)
    paths = {photo.digest: photo.path for photo in store.list_photos()}
    if missing := [photo.digest for photo in photos if photo.digest not in outputs]:
        for digest in tqdm(missing, desc="Vision tower"):
            inputs = backbone.prepare_image_inputs([open_photo(store.photo_directory / paths[digest])])
            features = backbone.model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask)
            outputs[digest] = features.pooler_output[0].cpu()
        with atomic_file(cache, overwrite=True) as temporary_path:
            save_file(outputs, temporary_path)
    return outputs


def extract_runtime_states(
    source: Store, photos: Sequence[CaptionedPhoto], work_directory: Path, four_bit: bool
) -> Store:
    """Extract the photo and caption states in float32, or with 4-bit weights and bfloat16 activations."""
    options = ReadOptions(dtype="bfloat16" if four_bit else "float32")
    with open_update(source.photo_directory, work_directory / ("4-bit" if four_bit else "float32"), options) as update:
        store = update.store
        backbone = update.backbone
        vision = load_vision_outputs(source, photos, work_directory / "vision.safetensors")
        stored_keys = store.get_keys("image")
        if four_bit:
            quantize_to_4_bits(backbone.model.get_decoder())
        prompt = backbone.prepare_image_inputs([Image.new("RGB", (64, 64))]).input_ids
        missing_digests = (photo.digest for photo in photos if photo.digest not in stored_keys)
        for digests in tqdm(list(batched(missing_digests, 16, strict=False)), desc="Photos"):
            features = BaseModelOutputWithPooling(pooler_output=[vision[digest] for digest in digests])
            inputs = {"input_ids": prompt.expand(len(digests), -1), "mm_encoder_outputs": {"image": features}}
            store.put_states("image", digests, read_states(backbone.model, inputs, store.config))
        read_texts(store, backbone, (text for photo in photos for text in photo.texts))
    return store


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--train", type=int, default=300, help="training photos")
    parser.add_argument("--test", type=int, default=500, help="test photos, from the end")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recipes", nargs="+", default=["v1", "v2", "v3", "default"])
    args = parser.parse_args()
    source = extract(args.photos, args.work_directory / "states")
    training = select_training_photos(source)[: args.train]
    test = [photo for photo in source.list_captioned_photos() if photo.is_test][-args.test :]
    float32_store, quantized_store = (
        extract_runtime_states(source, training + test, args.work_directory, four_bit) for four_bit in (False, True)
    )

    print("| head | mean R@1: float32 | 4-bit | 4-bit, recalibrated | 4-bit, trained again (default only) |")
    for recipe in args.recipes:
        results = []
        for seed in range(args.seeds):
            head = train(
                float32_store,
                TrainOptions(recipe, drift=quantized_store if recipe == "v3" else None, seed=seed),
                training,
            )
            sample = load_pairs(
                quantized_store, training[:CALIBRATION_PHOTO_COUNT], (head.config.image_views, head.config.text_views)
            )
            recalibrated = deepcopy(head).recalibrate(
                sample.images.flatten(1), sample.texts[sample.first_caption_indices].flatten(1)
            )
            cases = [(head, float32_store), (head, quantized_store), (recalibrated, quantized_store)]
            if recipe == "default":
                cases.append((train(quantized_store, TrainOptions(seed=seed), training), quantized_store))
            results.append([compute_mean_recall(evaluate(*case, test)) for case in cases])
        print(
            f"| {recipe} | {' | '.join(f'{100 * fmean(case):.2f}' for case in zip(*results, strict=True))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
