"""The decoding policy, through the table reader."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grt.cli import main
from grt.files.tables import open_table

WIDE_ENCODINGS = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SENTENCES = ["rain", "A man plays a guitar.\n", "Привет", "مرحبا\n", "नमस्ते दुनिया", "สวัสดีครับ", "今天下雨了。\n"]


def read_texts(path, content, **options):
    path.write_bytes(content)
    return list(open_table(path, ["text"], **options).iter_cells("text"))


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE_ENCODINGS])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "café\r\n雨\r\n"), ("a.csv", "text,n\ncafé,1\n雨,2"), ("a.json", '["café", "雨"]')],
)
def test_byte_order_mark_selects_encoding(tmp_path, name, content, encoding):
    data = f"\ufeff{content}".encode(encoding)
    assert read_texts(tmp_path / name, data) == ["café", "雨"]
    assert read_texts(tmp_path / name, data, encoding="cp1252") == ["café", "雨"]
    assert read_texts(tmp_path / f"{name}.gz", gzip.compress(data)) == ["café", "雨"]


@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
@pytest.mark.parametrize("sentence", SENTENCES)
def test_wide_encoding_without_byte_order_mark_must_be_named(tmp_path, sentence, encoding):
    for wrong_encoding in ("utf-8-sig", "utf-16"):
        with pytest.raises(ValueError, match="`encoding"):
            read_texts(tmp_path / "a.txt", sentence.encode(encoding), encoding=wrong_encoding)
    assert read_texts(tmp_path / "a.txt", sentence.encode(encoding), encoding=encoding) == [sentence.strip()]


def test_embed_names_encoding_flag(tmp_path, capsys):
    (tmp_path / "in.txt").write_bytes("one line\r\n".encode("utf-16-le"))
    assert main(["embed", str(tmp_path / "in.txt"), "-o", str(tmp_path / "out.npy")]) == 1
    assert "pass --encoding utf-16-le" in capsys.readouterr().err
    assert not (tmp_path / "out.npy").exists()


def test_occasional_nul_is_text(tmp_path):
    texts = ["scraped\0text", *["a normal sentence"] * 10]
    assert read_texts(tmp_path / "a.txt", "\n".join(texts).encode()) == texts


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1), st.integers(8180, 8200))
def test_utf_8_is_accepted_wherever_the_prefix_ends(tmp_path_factory, text, offset):
    path = tmp_path_factory.getbasetemp() / "prefix.txt"
    assert read_texts(path, ("a" * offset + text).encode()) == ["a" * offset + text]
