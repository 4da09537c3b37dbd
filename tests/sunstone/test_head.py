import json
import os
from fractions import Fraction
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grt import SunstoneHead, sunstone_head
from grt.sunstone_head import SideMap, SunstoneConfig, View


def make_small_head():
    torch.manual_seed(0)
    config = SunstoneConfig("owner/model", [(3, "mean")], [(1, "mean"), (3, "last")], processor={"a": 1}, bos=False)
    sides = (SideMap(torch.randn(4, width), torch.randn(width), torch.randn(4)) for width in (8, 6))
    return SunstoneHead(*sides, config)


def make_published_checkpoint(width, output_width=1024, dtype=torch.float32):
    torch.manual_seed(0)
    sides = {
        s: {"weight": torch.randn(output_width, width, dtype=dtype), "bias": torch.randn(output_width) * 9}
        for s in ("img", "txt")
    }
    means = {name: torch.randn(width, dtype=dtype) * 2 for name in ("mu_img", "mu_txt")}
    return sides | means | {"meta": {"note": "anything", "scores": [0.5]}}


@pytest.mark.parametrize(
    ("width", "dtype", "backbone", "layer", "bos"),
    [
        (5376, torch.float32, "google/gemma-4-31B-it", 47, True),
        (5376, torch.bfloat16, "google/gemma-4-31B-it", 47, True),
        (2048, torch.float32, "Qwen/Qwen2.5-VL-3B-Instruct", 29, False),
    ],
)
def test_published_file_matches_published_formula(tmp_path, width, dtype, backbone, layer, bos):
    checkpoint = make_published_checkpoint(width, dtype=dtype)
    torch.save(checkpoint, tmp_path / "head.pt")
    head = SunstoneHead.from_published(tmp_path / "head.pt")
    states = np.random.default_rng(0).normal(size=(3, width))
    for side, encode in (("img", head.encode_images), ("txt", head.encode_texts)):
        weight, bias, mean = (t.double().numpy() for t in (*checkpoint[side].values(), checkpoint[f"mu_{side}"]))
        expected = (states - mean) @ weight.T + bias
        np.testing.assert_allclose(encode(states), expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-6)
    views = ((View(layer, "mean"),), (View(layer, "last"),))
    pixels = 500_000 if "Qwen" in backbone else None
    assert head.config == SunstoneConfig(backbone, *views, bos=bos, max_pixels=pixels)


@pytest.mark.parametrize(
    ("name", "repo", "file"),
    [
        ("v1", "RiverRider/srt-sunstone-linear-head", "sunstone_linear_head.pt"),
        ("v2", "RiverRider/srt-sunstone-linear-head", "sunstone_linear_head_v2_jitter30.pt"),
        ("owner/repo", "owner/repo", "sunstone_linear_head_v3_drift.pt"),
        ("owner/repo/other.pt", "owner/repo", "other.pt"),
    ],
)
def test_resolves_published_files_by_hub_name(tmp_path, monkeypatch, name, repo, file):
    torch.save(make_published_checkpoint(8, 4), tmp_path / "head.pt")
    download = Mock(return_value=tmp_path / "head.pt")
    monkeypatch.setattr(sunstone_head, "hf_hub_download", download)
    head = SunstoneHead.from_published(name, backbone="my/model", layer=2)
    download.assert_called_once_with(repo, file)
    assert (head.config.backbone, head.config.text_views) == ("my/model", (View(2, "last"),))


@pytest.mark.parametrize(
    "content", [{"img": 1}, [1], make_published_checkpoint(8, 4) | {"meta": Fraction(1, 2)}, b"", b"junk" * 9]
)
def test_rejects_other_files_and_pickled_objects(tmp_path, content):
    file = tmp_path / "head.pt"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(ValueError, match="not a published Sunstone head"):
        SunstoneHead.from_published(file)


@pytest.mark.slow
def test_round_trip_and_load_without_the_package(tmp_path, root, run_without_package):
    head = make_small_head()
    head.save_pretrained(tmp_path / "head")
    loaded = SunstoneHead.from_pretrained(tmp_path / "head")
    assert loaded.config == head.config
    assert torch.equal(loaded.encode_texts(torch.ones(6)), head.encode_texts(torch.ones(6)))
    (tmp_path / "sunstone_head.py").write_bytes((root / "sunstone_head.py").read_bytes())
    code = "import sunstone_head as s; print(s.SunstoneHead.from_pretrained('head').encode_images([1.] * 8).tolist())"
    assert json.loads(run_without_package(code).stdout) == pytest.approx(head.encode_images([1.0] * 8).tolist())


def test_rejects_newer_damaged_and_foreign_directories(tmp_path):
    make_small_head().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(ValueError, match="damaged"):
        SunstoneHead.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(settings | {"format_version": 2}))
    with pytest.raises(ValueError, match="upgrade grt"):
        SunstoneHead.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ValueError, match="another kind of model"):
        make_small_head().save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size == 100


def test_failed_save_keeps_the_old_head(tmp_path):
    head = make_small_head()
    head.save_pretrained(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    head.text_encoder = Mock(save=Mock(side_effect=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        head.save_pretrained(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@given(st.lists(st.floats(-50, 50), min_size=8, max_size=8))
def test_recalibration_undoes_any_shift(shift):
    states = torch.randn(20, 8, generator=torch.Generator().manual_seed(1))
    shift = torch.tensor(shift)
    expected = make_small_head().recalibrate(states).encode_images(states)
    head = make_small_head()
    head.recalibrate(image_states=states + shift)
    torch.testing.assert_close(head.encode_images(states + shift), expected, atol=1e-4, rtol=0)
    assert torch.equal(head.text.mean, make_small_head().text.mean)


def test_rejects_invalid_states_without_changing_the_head():
    head = make_small_head()
    with pytest.raises(ValueError, match=r"image states of width 8, got shape \(2, 6\)"):
        head.encode_images(torch.ones(2, 6))
    with pytest.raises(ValueError, match="NaN"):
        head.recalibrate(torch.ones(5, 8), torch.full((5, 6), torch.nan))
    with pytest.raises(ValueError, match="at least 2"):
        head.recalibrate(torch.ones(1, 8))
    with pytest.raises(ValueError, match="or both"):
        head.recalibrate()
    assert torch.equal(head.image.mean, make_small_head().image.mean)
