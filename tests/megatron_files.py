"""Writes Megatron .bin and .idx files without Megatron, which requires PyTorch.

`python -m tests.megatron_files` regenerates the pair in `fixtures/` with Megatron.
"""

import itertools
import struct
from pathlib import Path

import numpy as np

DTYPE_CODES = dict(
    zip(["u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"], itertools.count(1))
)
FIXTURE_PREFIX = Path(__file__).parent / "fixtures" / "megatron"
# Covers documents with zero, one and several sequences, and empty sequences.
DOCUMENTS = [[], [[1, 2, 3]], [[4], [], [5, 6]], [[]], [], [[7, 8], [9]], []]


def write_shard(prefix, documents, dtype="u2"):
    sequences = [
        np.array(sequence, dtype) for document in documents for sequence in document
    ]
    sizes = np.array(list(map(len, sequences)), "<i4")
    pointers = (sizes.cumsum(dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    document_indices = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = struct.pack(
        "<QBQQ", 1, DTYPE_CODES[dtype], len(sizes), len(document_indices)
    )
    parts = [b"MMIDIDX\0\0", header, sizes, pointers, document_indices]
    Path(f"{prefix}.idx").write_bytes(b"".join(parts))
    Path(f"{prefix}.bin").write_bytes(b"".join(sequences))
    return prefix


def write_with_megatron(prefix, documents, dtype="u2", multimodal=False):
    from megatron.core.datasets import indexed_dataset

    scalar_type = np.dtype(dtype).type
    builder = indexed_dataset.IndexedDatasetBuilder(
        f"{prefix}.bin", scalar_type, multimodal
    )
    for document in documents:
        tokens = list(itertools.chain(*document))
        builder.add_document(tokens, list(map(len, document)), [0] * len(document))
    builder.finalize(f"{prefix}.idx")
    return prefix


if __name__ == "__main__":
    write_with_megatron(FIXTURE_PREFIX, DOCUMENTS)
