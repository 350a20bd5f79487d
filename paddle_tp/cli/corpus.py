"""The demo's text: decoding a user's file, its words as ids, and batches of them."""

import itertools
import re
import sys
import unicodedata
import zlib
from collections import defaultdict
from dataclasses import dataclass

import chardet
import numpy as np

from paddle_tp._tools.launch import CommandError
from paddle_tp.cli import limits

LARGEST_VOCABULARY, SMALLEST_VOCABULARY = 4096, 64
# A word or a sign. Chinese and Japanese have no spaces, so there each character is a word.
_WORD = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|[^\s\ufeff\x1a]")
# These are valid ASCII, so they would claim logs that hold terminal escape sequences.
_ESCAPE_ENCODINGS = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext")


def read_text(path: str | None, encoding: str | None = None) -> str:
    """The file's text, or without one Python's own documentation."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics[name] for name in sorted(topics))
    advice = (
        "Name its encoding with --encoding, such as utf-16, gbk or cp1252, or save it as UTF-8."
    )
    try:
        with open(path, "rb") as file:
            data = file.read(limits.LARGEST_TEXT + 1)  # a pipe or a device may never end
        limits.check_text_size(path, len(data))
        text = data.decode(encoding := encoding or _detect(data))
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise CommandError(f"Cannot read {path} as {encoding}: {error}. {advice}") from None
    if "\0" in text:
        raise CommandError(f"{path} holds NUL bytes, so it is not {encoding} text. {advice}")
    if not _WORD.search(text):
        raise CommandError(f"{path} is empty: there are no words to train on.")
    print(f"Read {path} as {encoding}.", file=sys.stderr)
    return text


def _detect(data: bytes) -> str:
    detected = chardet.detect(
        data,
        max_bytes=limits.LARGEST_TEXT,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=_ESCAPE_ENCODINGS,
    )
    return (detected["encoding"] or "utf-8").upper()


@dataclass(frozen=True)
class Corpus:
    ids: np.ndarray
    vocab: int

    @classmethod
    def of(cls, text: str) -> "Corpus":
        """The most frequent words get ids from 1 up, and all others share 0."""
        numbers: dict[str, int] = defaultdict(itertools.count().__next__)  # in order of appearance
        words = _WORD.finditer(unicodedata.normalize("NFC", text))
        numbered = np.fromiter((numbers[word[0]] for word in words), np.int32)
        frequent = np.argsort(-np.bincount(numbered), kind="stable")[: LARGEST_VOCABULARY - 1]
        ids = np.zeros(len(numbers), np.int64)
        ids[frequent] = np.arange(1, len(frequent) + 1)
        return cls(ids[numbered], max(len(frequent) + 1, SMALLEST_VOCABULARY))

    @property
    def checksum(self) -> int:
        return zlib.crc32(np.ascontiguousarray(self.ids, "<i8").data)

    def batch(self, step: int, samples: int, length: int, held_out: bool = False) -> np.ndarray:
        """[samples, length] ids, fixed by the step. The last twentieth of the text is held out."""
        cut = len(self.ids) - len(self.ids) // 20
        ids = self.ids[cut:] if held_out and cut < len(self.ids) else self.ids[:cut]
        starts = np.random.default_rng([step, held_out]).integers(len(ids), size=(samples, 1))
        return ids[(starts + np.arange(length)) % len(ids)]
