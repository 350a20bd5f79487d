"""A file gives the same ids however it was saved, and one that cannot be used gets a message."""

import zlib
from collections import Counter

import numpy as np
import pytest

from paddle_tp.cli.corpus import LARGEST_VOCABULARY, Corpus, read_text
from support.command import paddle_tp

TEXT = "Café au lait, naïve résumé.\nThe quick brown fox; 你好。\n" * 5
CHINESE = "春天来了，河边的柳树发出了新芽。孩子们在草地上放风筝，老人们坐在长椅上聊天。\n"  # noqa: RUF001
SAVED = {
    "a BOM": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "decomposed accents": TEXT.replace("é", "e\u0301").encode(),
    "a DOS end of file": TEXT.encode() + b"\x1a",
    "UTF-16 BE with a BOM": ("\ufeff" + TEXT).encode("utf-16-be"),
    "UTF-16 with CRLF": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 LE": TEXT.encode("utf-16-le"),
    "UTF-16 BE": TEXT.encode("utf-16-be"),
    "UTF-32": TEXT.encode("utf-32"),
}
WRITTEN = {
    "GBK": (CHINESE, "gbk"),
    "GBK after English": ("The quick brown fox jumps over the lazy dog.\n" * 5 + CHINESE, "gbk"),
    "Windows-1252": ("Le garçon a déjà mangé près de la fenêtre, à côté du théâtre.\n", "cp1252"),
    "an accent after 300 kB of ASCII": ("a b " * 75_000 + "é", "utf-8"),
    "a start like a bitmap's": ("BMW makes cars in München.", "utf-8"),
    "terminal escapes": ("\x1b[1mbold\x1b[0m \x1b$B there \x1b(B\n" * 4, "utf-8"),
    "ASCII that looks like UTF-7 or HZ": ("a +ZeVnLIqe- b ~{<:Ky2;S{#,~} c", "utf-8"),
    "a stale declaration": (f'<meta charset="gbk">{CHINESE}', "utf-8"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_ids_however_it_was_saved(tmp_path, name):
    (path := tmp_path / "text.txt").write_bytes(SAVED[name])
    assert np.array_equal(Corpus.of(read_text(path)).ids, Corpus.of(TEXT).ids)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_file_gives_the_text_that_was_written(tmp_path, name):
    text, encoding = WRITTEN[name]
    (path := tmp_path / "text.txt").write_bytes(text.encode(encoding))
    assert read_text(path) == text


def test_a_named_encoding_replaces_the_guess(tmp_path):
    (path := tmp_path / "text.txt").write_bytes("é".encode())
    assert read_text(path, "cp1252") == "Ã©"
    finished = paddle_tp("demo", "--text", path, "--encoding", "no such thing")
    assert finished.status == 1 and "unknown encoding" in finished.errors


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "as UTF-8"),
        ("abc".encode("utf-16")[:-1], "as UTF-16"),
        (b"\0" * 64, "NUL bytes"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "picture", "cut short", "zeros", "missing"],
)
def test_a_file_that_cannot_be_used_gets_a_message(tmp_path, data, message):
    if data is not None:
        (tmp_path / "text.txt").write_bytes(data)
    finished = paddle_tp("demo", "--text", tmp_path / "text.txt")
    assert finished.status == 1 and message in finished.errors and "text.txt" in finished.errors


def test_ids_rank_words_by_frequency_and_then_by_first_use():
    """A stored checkpoint holds the checksum of these ids, so neither may change."""
    words = [
        f"w{n}" for n in np.random.default_rng(0).integers(2 * LARGEST_VOCABULARY, size=30_000)
    ]
    frequent = Counter(words).most_common(LARGEST_VOCABULARY - 1)
    index = {word: i for i, (word, _) in enumerate(frequent, 1)}
    expected, corpus = [index.get(word, 0) for word in words], Corpus.of(" ".join(words))
    assert corpus.ids.tolist() == expected and corpus.vocab == LARGEST_VOCABULARY
    assert corpus.checksum == zlib.crc32(np.array(expected, "<i8").tobytes())
