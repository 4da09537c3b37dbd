import json
import os
import shutil
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer

import grt.sunstone
from grt import SunstoneHead
from grt.files.lock import lock_directory
from grt.sunstone import Backbone, PhotoIndex, Store
from grt.sunstone.index import format_as_caption
from grt.sunstone.photos import open_photo


@pytest.fixture
def photo_directory(tmp_path, write_image):
    for image_index in range(6):
        write_image(tmp_path / "photos" / f"{image_index}.png", 200 + 7 * image_index)
    return tmp_path / "photos"


@pytest.fixture
def run_index(run_sunstone, photo_directory, head_directory):
    return lambda *options, **keywords: run_sunstone(
        "index", photo_directory, "--head", head_directory, "--dtype", "float32", *options, **keywords
    )


def assert_vectors_match_photos(photo_directory, names):
    photo_index = PhotoIndex(photo_directory, device="cpu")
    assert [photo.path for photo in photo_index.photos] == sorted(names)
    expected = photo_index.embedder.encode_images(
        [open_photo(photo_directory / photo.path) for photo in photo_index.photos]
    )
    torch.testing.assert_close(photo_index.vectors, expected, atol=1e-3, rtol=0)


def test_search_by_text_and_by_image(
    run_sunstone, run_index, photo_directory, write_image, tmp_path, image_batch_sizes
):
    run_index()
    query = write_image(tmp_path / "like.png", 200 + 7 * 3 + 36)[1]
    hits = json.loads(run_sunstone("search", photo_directory, *query.split(), "--json", "--top", 3).out)
    assert len(hits) == 3 and hits[0]["path"] == str(photo_directory / "3.png")
    assert (
        run_sunstone("search", photo_directory, "--image", tmp_path / "like.png").out.splitlines()[0].endswith("3.png")
    )
    image_batch_sizes.clear()
    assert run_sunstone("search", photo_directory, "--image", photo_directory / "2.png").out.startswith(
        f" 1.000  {photo_directory / '2.png'}"
    )
    assert not image_batch_sizes
    (photo_directory / "3.png").unlink()
    assert len(lines := run_sunstone("search", photo_directory, query, "--top", 5).out.splitlines()) == 5
    assert not any(line.endswith("3.png") for line in lines)
    run_sunstone("search", photo_directory, "--top", 1, " ", expected_error="empty text")


def test_formats_keywords_as_caption():
    queries = ["bench", " red\ncar ", "a dog in Rome", "Two dogs run."]
    assert list(map(format_as_caption, queries)) == [
        "There is bench.",
        "There is red car.",
        "A dog in Rome.",
        "Two dogs run.",
    ]


def test_captions_can_be_ignored(run_index, photo_directory):
    (photo_directory / "metadata.csv").write_text("file_name,label\n0.png,3\n")
    run_index(expected_error="--no-captions")
    run_index("--no-captions")
    run_index()
    run_index("--caption-column", "label")
    run_index()
    assert [photo.texts for photo in Store(photo_directory).list_captioned_photos()] == [["3"]]


def test_only_new_content_is_read(run_index, photo_directory, write_image, image_batch_sizes):
    run_index()
    image_batch_sizes.clear()
    run_index()
    (photo_directory / "trip").mkdir()
    (photo_directory / "0.png").rename(photo_directory / "trip/renamed.PNG")
    shutil.copy(photo_directory / "1.png", photo_directory / "copy.png")
    (photo_directory / "2.png").unlink()
    run_index()
    assert not image_batch_sizes
    before = (photo_directory / "3.png").stat()
    write_image(photo_directory / "3.png", 1)
    os.utime(photo_directory / "3.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    run_index()
    assert image_batch_sizes == [1]
    assert len(Store(photo_directory).get_keys("image")) == 5
    assert_vectors_match_photos(photo_directory, ["1.png", "3.png", "4.png", "5.png", "copy.png", "trip/renamed.PNG"])


def test_reports_removed_photos_but_not_renamed_ones(run_index, photo_directory):
    assert "removed" not in run_index().err
    (photo_directory / "0.png").rename(photo_directory / "renamed.png")
    (photo_directory / "1.png").unlink()
    (photo_directory / "#recycle").mkdir()
    (photo_directory / "2.png").rename(photo_directory / "#recycle/2.png")
    assert run_index().err == f"removed 2 photos from {photo_directory / '.sunstone'}: 1.png, 2.png\n"
    assert not run_index().err


def test_resumes_interrupted_run(run_index, photo_directory, head_directory, image_batch_sizes, monkeypatch):
    put_states = Store.put_states

    def interrupt_second_batch(self, *args):
        if len(image_batch_sizes) == 2:
            raise KeyboardInterrupt
        put_states(self, *args)

    monkeypatch.setattr(Store, "put_states", interrupt_second_batch)
    options = grt.sunstone.ReadOptions(dtype="float32", batch_size=4)
    with pytest.raises(KeyboardInterrupt):
        grt.sunstone.build_index(photo_directory, head=SunstoneHead.from_pretrained(head_directory), options=options)
    run_index()
    assert image_batch_sizes == [4, 2, 2]
    assert_vectors_match_photos(photo_directory, [f"{n}.png" for n in range(6)])


def test_skips_invalid_files_and_keeps_rows_aligned(run_index, photo_directory):
    (photo_directory / "1.png").write_bytes((photo_directory / "1.png").read_bytes()[:200])
    (photo_directory / "._2.png").write_text("a resource fork")
    (photo_directory / "3b.jpg").symlink_to("nowhere")
    os.mkfifo(photo_directory / "3c.jpg")
    stderr = run_index().err
    assert all(f"skipped {photo_directory / name}" in stderr for name in ("1.png", "3b.jpg", "3c.jpg"))
    assert "._2" not in stderr
    assert_vectors_match_photos(photo_directory, ["0.png", "2.png", "3.png", "4.png", "5.png"])


def test_new_head_or_calibration_reuses_stored_states(
    run_sunstone, run_index, photo_directory, states, head_directory, tmp_path, image_batch_sizes
):
    run_index()
    image_batch_sizes.clear()
    results = [run_sunstone("search", photo_directory, "red").out]
    run_sunstone("train", states, tmp_path / "cosine", "--recipe", "cosine")
    results.append(run_sunstone("search", photo_directory, "red", "--head", tmp_path / "cosine").out)
    assert (
        "150 are recommended" in run_sunstone("recalibrate", head_directory, photo_directory, tmp_path / "centered").err
    )
    run_sunstone("index", photo_directory, "--head", tmp_path / "centered")
    results.append(run_sunstone("search", photo_directory, "red").out)
    run_sunstone("index", photo_directory)
    assert run_sunstone("search", photo_directory, "red").out == results[2]
    assert len(set(results)) == 3 and not image_batch_sizes


@pytest.mark.parametrize("photo_count", [1, 2, 24])
def test_indexes_directory_without_captions_or_head(
    run_sunstone, tmp_path, write_image, tiny_backbone, photo_count, image_batch_sizes
):
    for image_index in range(photo_count):
        write_image(tmp_path / "plain" / f"{image_index}.png", image_index)
    run_sunstone("index", tmp_path / "plain", "--backbone", tiny_backbone, "--dtype", "float32", "--describe", 22)
    assert sum(image_batch_sizes) == photo_count + 1  # one extra pass checks whether the prompt affects the states
    (tmp_path / "plain").rename(moved := tmp_path / "moved")
    assert len(Store(moved).list_captioned_photos(descriptions=True)) == min(photo_count, 22)
    image_batch_sizes.clear()
    run_sunstone("index", moved, "--describe", 22)
    hits = json.loads(run_sunstone("search", moved, "red wall", "--json", "--top", 99).out)
    assert len({hit["score"] for hit in hits}) == photo_count and not image_batch_sizes


def test_rejects_config_mismatches_without_data_loss(
    run_sunstone, run_index, photo_directory, tiny_backbone, tmp_path, head_directory, captioned_directory
):
    run_sunstone(
        "index", photo_directory, "--backbone", tiny_backbone, "--layers", 9, expected_error="layer 9 is out of range"
    )
    run_index()
    other = shutil.copytree(tiny_backbone, tmp_path / "other")
    run_sunstone("index", photo_directory, "--backbone", other, expected_error="was created with backbone")
    run_sunstone("index", photo_directory, "--layers", 4, expected_error="no image states for layer 4:mean")
    run_sunstone("index", photo_directory, "--dtype", "bfloat16", expected_error="was created with dtype float32")
    run_sunstone(
        "index",
        captioned_directory,
        "--index",
        photo_directory / ".sunstone",
        expected_error="belongs to the photos in",
    )
    run_sunstone("extract", captioned_directory, photo_directory, expected_error="already contains other files")
    run_sunstone("search", captioned_directory, "red", expected_error="contains no states")
    foreign = shutil.copytree(head_directory, tmp_path / "foreign")
    (foreign / "config.json").write_text((foreign / "config.json").read_text().replace(tiny_backbone, str(other)))
    run_sunstone("search", photo_directory, "red", "--head", foreign, expected_error="was created with backbone")
    with lock_directory(Store(photo_directory).directory):
        run_index(expected_error="another process")
    for photo in photo_directory.glob("*.png"):
        photo.unlink()
    run_index(expected_error="there is no photo")
    assert len(Store(photo_directory).get_keys("image")) == 6
    sqlite3.connect(photo_directory / ".sunstone/states.sqlite").execute("PRAGMA user_version = 2")
    run_sunstone("search", photo_directory, "red", expected_error="upgrade grt")


def test_index_accepts_moved_photos_and_rejects_others(
    run_sunstone, run_index, photo_directory, write_image, tmp_path, image_batch_sizes
):
    run_index("--index", index_directory := tmp_path / "index")
    photo_directory.rename(moved := tmp_path / "moved")
    write_image(tmp_path / "others/other.png", 1)
    image_batch_sizes.clear()
    run_sunstone("index", tmp_path / "others", "--index", index_directory, expected_error="belongs to the photos in")
    run_sunstone("index", moved, "--index", index_directory)
    assert run_sunstone("search", index_directory, "red").out.count(str(moved)) == 6 and not image_batch_sizes


def test_html_page_escapes_text(run_sunstone, run_index, photo_directory, tmp_path):
    (photo_directory / "0.png").rename(photo_directory / '"><b>#.png')
    (photo_directory / "metadata.csv").write_text('file_name,text\n1.png,"A ""red"" <b>wall"\n')
    run_index()
    run_sunstone("search", photo_directory, "<script>red</script>", "--html", page := tmp_path / "page.html")
    html = page.read_text()
    assert "<script>" not in html and "<b>" not in html and "&lt;script&gt;red" in html
    assert html.count("data:image/jpeg;base64,") == 6
    for alt in ("1.png: A &quot;red&quot; &lt;b&gt;wall", "2.png", "&quot;&gt;&lt;b&gt;#.png"):
        assert f'alt="{alt}"' in html
    run_sunstone("search", photo_directory, "red", "--html", page, expected_error="already exists")


def test_html_page_never_overwrites_an_input(run_sunstone, run_index, photo_directory, write_image, tmp_path):
    (captions := tmp_path / "captions.csv").write_text("file_name,text\n1.png,a wall\n")
    run_index("--captions", captions)
    write_image(query := tmp_path / "query.png", 1)
    (tmp_path / "link.html").symlink_to(query)
    for target in (
        query,
        tmp_path / "link.html",
        photo_directory / "2.png",
        photo_directory / ".sunstone/states.sqlite",
        captions,
    ):
        before = target.read_bytes()
        run_sunstone(
            "search", photo_directory, "--image", query, "--html", target, "--overwrite", expected_error="input"
        )
        assert target.read_bytes() == before
    (photo_directory / "results.html").write_text("an earlier page")
    run_sunstone("search", photo_directory, "red \udcff", "--html", photo_directory / "results.html", "--overwrite")
    assert (photo_directory / "results.html").read_text().count("<img") == 6


@pytest.mark.slow
def test_command_suppresses_library_warnings(photo_directory, tiny_backbone):
    Image.new("P", (32, 32)).save(
        photo_directory / "odd.jpg", "PNG", exif=b"II*\0\xff\xff\0\0"
    )  # Pillow warns of this block
    command = [sys.executable, "-m", "grt", "sunstone", "index", photo_directory, "--backbone", tiny_backbone]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"7 photos are indexed in {photo_directory / '.sunstone'}\n", "")


@pytest.mark.slow
def test_grt_text_side_needs_no_backbone(run_sunstone, states, photo_directory, tmp_path, monkeypatch):
    run_sunstone("train", states, tmp_path / "head", "--text-encoder", "shipped")
    saved = ("config.json", "model.safetensors", "text_encoder/model.safetensors")
    assert len({(tmp_path / "head" / name).stat().st_mode for name in saved}) == 1
    assert json.loads(run_sunstone("evaluate", tmp_path / "head", states, "--json").out)["text_to_image"]["5"] > 0.7
    run_sunstone("index", photo_directory, "--head", tmp_path / "head", "--dtype", "float32")
    shutil.rmtree(tmp_path / "head")
    monkeypatch.setattr(Backbone, "model", property(lambda _: pytest.fail("the backbone was loaded")))
    assert len(run_sunstone("search", photo_directory, "red over blue").out.splitlines()) == 6


def test_sentence_transformer_encodes_images_and_texts(run_index, photo_directory, head_directory, tmp_path):
    run_index()
    photo_index = PhotoIndex(photo_directory, device="cpu")
    inputs = ["red over blue", Image.open(photo_directory / "0.png"), str(photo_directory / "1.png"), "a wall"]
    texts = photo_index.embedder.encode_texts(["red over blue", "a wall"])
    expected = torch.stack([texts[0], *photo_index.vectors[:2], texts[1]]).numpy()
    model = grt.sunstone.load(head_directory, device="cpu")
    np.testing.assert_allclose(model.encode(inputs), expected, atol=1e-3)
    assert model.get_embedding_dimension() == expected.shape[1]
    model.save(str(tmp_path / "saved"))
    for directory in (head_directory, tmp_path / "saved"):
        loaded = SentenceTransformer(str(directory), trust_remote_code=True, device="cpu")
        np.testing.assert_allclose(loaded.encode(inputs[1]), expected[1], atol=1e-3)
