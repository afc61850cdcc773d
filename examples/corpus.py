"""A text corpus that needs no download: the sources of Python's standard library."""

import sysconfig
from pathlib import Path

import numpy as np

# Token IDs 0 to 255 are bytes. EOS marks the end of a document.
EOS = 256
VOCABULARY_SIZE = 257


def list_files() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def read_paragraphs(file_count: int) -> list[bytes]:
    texts = (path.read_bytes() for path in list_files()[:file_count])
    return [part for text in texts for part in text.split(b"\n\n") if part]


def tokenize(text: bytes) -> dict[str, np.ndarray]:
    return {"tokens": np.frombuffer(text, np.uint8).astype(np.int32)}
