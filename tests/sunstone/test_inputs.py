"""Photo decoding and caption parsing, on files as real programs write them."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from grt.sunstone import photos
from grt.sunstone.captions import Caption, read_captions
from grt.sunstone.photos import list_files, open_photo


def make_image(grayscale=False):
    """Create a landscape image with a different color in each corner."""
    corners = np.array([[(200, 30, 30), (30, 160, 30)], [(30, 30, 200), (255, 255, 255)]], np.uint8)
    image = Image.fromarray(corners.repeat(32, 0).repeat(48, 1))
    return image.convert("L").convert("RGB") if grayscale else image


def assert_image_close(path, expected):
    image = open_photo(path)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, float) - np.asarray(expected)).mean() < 4


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.heic", "a.tiff"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    make_image().rotate(90, expand=True).save(tmp_path / name, exif=exif.tobytes())
    assert_image_close(tmp_path / name, make_image())


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("P", "a.gif"), ("L", "a.jpg"), ("LA", "a.png")])
def test_converts_color_modes(tmp_path, mode, name):
    (make_image().quantize(4) if mode == "P" else make_image().convert(mode)).save(tmp_path / name, quality=95)
    assert_image_close(tmp_path / name, make_image(grayscale=mode.startswith("L")))


def test_scales_16_bit_grayscale(tmp_path):
    Image.fromarray(np.asarray(make_image().convert("L")).astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert_image_close(tmp_path / "a.png", make_image(grayscale=True))


def test_composites_transparency_on_white(tmp_path):
    image = make_image().convert("RGBA")
    image.paste((0, 0, 0, 0), (48, 32, 96, 64))
    image.save(tmp_path / "a.png")
    assert_image_close(tmp_path / "a.png", make_image())


def test_applies_icc_profile_and_ignores_invalid_one(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.merge("RGB", make_image().split()[::-1]).save(tmp_path / "a.png", icc_profile=swapped)
    assert_image_close(tmp_path / "a.png", make_image())
    make_image().save(tmp_path / "a.png", icc_profile=b"junk")
    assert_image_close(tmp_path / "a.png", make_image())


def test_invalid_photo_error_names_the_cause(tmp_path, monkeypatch):
    make_image().save(tmp_path / "whole.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "whole.png").read_bytes()[:100])
    (tmp_path / "text.jpg").write_text("not a photo")
    Image.new("RGB", (500, 2)).save(tmp_path / "strip.png")
    for name, cause in (("truncated.png", "is truncated"), ("text.jpg", "not an image"), ("strip.png", "500 x 2")):
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            open_photo(tmp_path / name)
    monkeypatch.setattr(photos, "MAX_PIXELS", 1000)
    with pytest.raises(ValueError, match="limit of 1,000 pixels"):
        open_photo(tmp_path / "truncated.png")  # rejected from the header, before decoding


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("progressive", [False, True])
def test_decodes_jpeg_without_end_marker(tmp_path, progressive):
    (tmp_path / "a.jpg").write_bytes(encode_image(make_image(), "JPEG", progressive=progressive)[:-2])
    assert_image_close(tmp_path / "a.jpg", make_image())


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}], ids=str)
def test_decodes_jpeg_with_other_bytes_instead_of_end_marker(tmp_path, options):
    content = encode_image(make_image(), "JPEG", **options)
    expected = Image.open(io.BytesIO(content))
    suffixes = [bytes(2), b"junk", b"\xff" * 50, content, np.random.default_rng(0).bytes(5000)]
    suffixes += [bytes([0xFF, code]) + payload for code in range(256) for payload in (b"", b"\0\x08abcdefgh")]
    for suffix in suffixes:
        (tmp_path / "a.jpg").write_bytes(content[:-2] + suffix)
        assert open_photo(tmp_path / "a.jpg").tobytes() == expected.tobytes(), suffix[:12]


@given(st.lists(st.sampled_from([b"\xff", b"\xff\xda", b"\xff\xc4", b"\0\x02"]) | st.binary()), st.booleans())
def test_any_bytes_after_the_last_jpeg_scan_are_ignored(tmp_path, fragments, progressive):
    content = encode_image(make_image(), "JPEG", progressive=progressive)
    (tmp_path / "a.jpg").write_bytes(content[:-2] + b"".join(fragments))
    assert_image_close(tmp_path / "a.jpg", make_image())


def test_rejects_jpeg_without_image_data(tmp_path):
    content = encode_image(make_image(), "JPEG")
    (tmp_path / "a.jpg").write_bytes(content[: content.index(b"\xff\xda")] + b"\xff\x02junk")
    with pytest.raises(ValueError, match=r"a\.jpg: "):
        open_photo(tmp_path / "a.jpg")


def test_decodes_top_rows_of_truncated_jpeg(tmp_path):
    content = encode_image(Image.effect_mandelbrot((256, 256), (-2, -1, 1, 1), 50), "JPEG")
    (tmp_path / "whole.jpg").write_bytes(content)
    (tmp_path / "truncated.jpg").write_bytes(content[: len(content) * 3 // 4])
    np.testing.assert_array_equal(
        *(np.asarray(open_photo(tmp_path / f"{name}.jpg"))[:128] for name in ("truncated", "whole"))
    )


def test_decodes_png_with_invalid_metadata(tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", "plain")
    bad_checksum = encode_image(make_image(), "PNG", pnginfo=metadata).replace(b"plain", b"other")
    metadata.add_text("History", "x" * 5_000_000, zip=True)
    for content in (
        bad_checksum,
        encode_image(make_image(), "PNG", pnginfo=metadata),
        encode_image(make_image(), "PNG")[:-12],
    ):
        (tmp_path / "a.png").write_bytes(content)
        assert_image_close(tmp_path / "a.png", make_image())


def make_exif(tag, tag_type, count, value):
    """Create an EXIF block with a 90-degree orientation, and one more tag whose data is the 8 bytes of `value`."""
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHII", tag, tag_type, count, 38)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4) + value


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_negative_exif_resolution_preserves_orientation(tmp_path, kind):
    exif = make_exif(0x011A, 10, 1, struct.pack("<ii", -72, 1))
    (tmp_path / "a").write_bytes(encode_image(make_image().rotate(90, expand=True), kind, exif=exif))
    assert_image_close(tmp_path / "a", make_image())


@pytest.mark.filterwarnings("ignore:::PIL")
@given(
    st.sampled_from([0x011A, 0x0128, 0x010F, 0x0132, 0x8769, 0x8825]),
    st.integers(0, 13),
    st.sampled_from([0, 1, 2, 8, 2**31]),
    st.binary(min_size=8, max_size=8),
)
def test_malformed_exif_tag_preserves_orientation(tmp_path, tag, kind, count, value):
    exif = make_exif(tag, kind, count, value)
    (tmp_path / "a.jpg").write_bytes(encode_image(make_image().rotate(90, expand=True), "JPEG", exif=exif))
    assert_image_close(tmp_path / "a.jpg", make_image())


@pytest.mark.filterwarnings("error")
def test_decodes_200_megapixel_jpeg_at_reduced_scale(tmp_path, monkeypatch):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    sizes = []
    convert_to_srgb = photos.convert_to_srgb
    monkeypatch.setattr(photos, "convert_to_srgb", lambda image: sizes.append(image.size) or convert_to_srgb(image))
    assert_image_close(tmp_path / "a.jpg", Image.new("RGB", (2040, 1530), (90, 90, 90)))
    assert sizes == [(2040, 1530)] and Image.MAX_IMAGE_PIXELS < 10**8
    monkeypatch.setattr(photos, "MAX_JPEG_PIXELS", 10**7)
    with pytest.raises(ValueError, match="10,000,000 for a JPEG"):
        open_photo(tmp_path / "a.jpg")


def test_skips_system_directories(tmp_path):
    included = ["#beach/a.jpg", "@home/a.jpg", "My.photoslibrary/originals/a.jpg", "recycle/a.jpg", "resources/a.jpg"]
    excluded = ["trip/@eaDir/a.jpg/THUMB.jpg", "#recycle/a.jpg", "$Recycle.Bin/1/a.jpg", "__MACOSX/a.jpg"]
    excluded += [".Trash-1000/a.jpg", "My.photoslibrary/resources/derivatives/a.jpg", "My Previews.lrdata/a.jpg"]
    for name in included + excluded:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list_files(tmp_path, pytest.fail) == list(map(Path, included))


PHOTOS = [Path("a.jpg"), Path("trip/cafe\u0301.JPG")]
COCO = {
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 9, "file_name": "trip/café.JPG"}],
    "annotations": [{"image_id": n, "caption": text} for n, text in ((7, "one "), (7, "two"), (7, None), (9, "NA"))],
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "m.jsonl",
            '{"file_name":"a.jpg","captions":["one","two"]}\n\n{"file_name":"trip/café.JPG","captions":["NA"]}',
        ),
        ("m.csv", "file_name,text\na.jpg,one\na.jpg,two\na.jpg,\n./trip/café.JPG,NA\n"),
        ("m.csv", "\ufeffMy photos;\r\nFile Name;Caption\r\nA.JPG;one\r\n;\r\na.jpg;two\r\ntrip\\café.jpg;NA\r\n"),
        ("m.csv", "image,caption_1,caption_2\na.jpg,one,two\ntrip/café.JPG,NA,\n"),
        ("m.csv", "file_name,captions\na.jpg,\"['one', 'two']\"\ntrip/café.JPG,['NA']\n"),
        ("captions.txt", "image,caption\na.jpg,one\na.jpg,two\ntrip/café.JPG,NA\n"),
        ("coco.json", json.dumps(COCO)),
    ],
)
def test_reads_caption_formats(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    expected = [Caption(PHOTOS[0], "one", False), Caption(PHOTOS[0], "two", False), Caption(PHOTOS[1], "NA", False)]
    assert read_captions([tmp_path / name], tmp_path, PHOTOS, pytest.fail) == expected


@pytest.mark.parametrize("split", ["test", "Test", "testing"])
def test_split_directories_and_missing_photos(tmp_path, split):
    (tmp_path / split).mkdir()
    (source := tmp_path / split / "metadata.csv").write_text("file_name,text\na.jpg,one\ngone.jpg,two\n")
    warnings = []
    actual = read_captions([source], tmp_path, [Path("a.jpg"), Path(split, "a.jpg")], warnings.append)
    assert actual == [Caption(Path(split, "a.jpg"), "one", True)]
    assert "'gone.jpg'" in warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.csv", "file_name,label\na.jpg,3\n", "no column 'captions'"),
        ("m.csv", "file_name,text\nb.jpg,one\n", "no caption for any photo"),
        ("m.csv", "file_name,text\n,one\n", "line 2 must name exactly one photo"),
        ("coco.json", json.dumps(COCO | {"annotations": [{"image_id": 7, "bbox": []}]}), "not a COCO captions file"),
    ],
)
def test_rejects_invalid_caption_files(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_captions([tmp_path / name], tmp_path, PHOTOS, print)
