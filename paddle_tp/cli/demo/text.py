"""The demo's text: decoding a user's file, its words as ids, and batches of them."""

import codecs
import re
import unicodedata
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paddle_tp._tools.launch import CommandError

LARGEST_VOCABULARY, SMALLEST_VOCABULARY = 4096, 64
# A word or a sign. Chinese and Japanese have no spaces, so there each character is a word.
_WORD = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|[^\s\ufeff\x1a]")
# UTF-32's marks begin as UTF-16's do, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | None) -> str:
    """The file's text, or without one Python's own documentation."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics[name] for name in sorted(topics))
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise CommandError(
            f"Cannot decode {path}: byte {error.start} is not valid {encoding.upper()}. "
            "Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise CommandError(f"Cannot decode {path}: it holds NUL bytes, so it is not a text file.")
    if not _WORD.search(text):
        raise CommandError(f"{path} is empty: there are no words to train on.")
    return text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its spaces and line ends.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) and max(even, odd) > len(data) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


@dataclass(frozen=True)
class Corpus:
    ids: np.ndarray
    vocab: int

    @classmethod
    def of(cls, text: str) -> "Corpus":
        """The most frequent words get ids from 1 up, and all others share 0."""
        words = _WORD.findall(unicodedata.normalize("NFC", text))
        frequent = Counter(words).most_common(LARGEST_VOCABULARY - 1)
        index = {word: i for i, (word, _) in enumerate(frequent, 1)}
        ids = np.array([index.get(word, 0) for word in words], np.int64)
        return cls(ids, max(len(index) + 1, SMALLEST_VOCABULARY))

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.ids.astype("<i8").tobytes())

    def batch(self, step: int, samples: int, length: int, held_out: bool = False) -> np.ndarray:
        """[samples, length] ids, fixed by the step. The last twentieth of the text is held out."""
        cut = len(self.ids) - len(self.ids) // 20
        ids = self.ids[cut:] if held_out and cut < len(self.ids) else self.ids[:cut]
        starts = np.random.default_rng([step, held_out]).integers(len(ids), size=(samples, 1))
        return ids[(starts + np.arange(length)) % len(ids)]
