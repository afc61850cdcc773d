"""A corpus of random tokens, written in each format by that format's own library."""

import contextlib
import functools
import importlib
import struct
import tempfile
import warnings
from pathlib import Path

import numpy as np

VOCABULARY_SIZE = 50_257
EOS_ID = 50_256


@contextlib.contextmanager
def create_temporary_corpus(lengths):
    with tempfile.TemporaryDirectory() as directory:
        yield Corpus(lengths, Path(directory))


def generate_tokens(lengths):
    """Returns the flat uint16 tokens of documents that each end in `EOS_ID`."""
    tokens = np.random.default_rng(1).integers(1, EOS_ID, lengths.sum(), np.uint16)
    tokens[lengths.cumsum() - 1] = EOS_ID
    return tokens


class Corpus:
    """Documents of `lengths`. Each format is written to `directory` on first access."""

    def __init__(self, lengths, directory):
        self.lengths = lengths
        self.directory = directory
        self.offsets = np.append(0, lengths.cumsum())
        self.tokens = generate_tokens(lengths)

    def split_documents(self):
        return np.split(self.tokens, self.offsets[1:-1])

    @functools.cached_property
    def megatron_prefix(self):
        prefix = str(self.directory / "corpus")
        indexed_dataset = import_megatron_module("indexed_dataset")
        builder = indexed_dataset.IndexedDatasetBuilder(prefix + ".bin", np.uint16)
        for document in self.split_documents():
            builder.add_document(document, [len(document)])
        builder.finalize(prefix + ".idx")
        return prefix

    @functools.cached_property
    def flat_path(self):
        path = self.directory / "flat.bin"
        self.tokens.tofile(path)
        return path

    @functools.cached_property
    def hugging_face_dataset(self):
        import datasets

        datasets.disable_progress_bars()
        path = self.directory / "dataset"
        datasets.Dataset(self._make_table()).save_to_disk(path)
        return datasets.load_from_disk(path)

    @functools.cached_property
    def parquet_path(self):
        from pyarrow import parquet

        path = str(self.directory / "corpus.parquet")
        parquet.write_table(self._make_table(), path, row_group_size=1000)
        return path

    @functools.cached_property
    def array_record_path(self):
        records = map(np.ndarray.tobytes, self.split_documents())
        return write_array_record(self.directory / "ids", records)

    def _make_table(self):
        import pyarrow as pa

        column = pa.ListArray.from_arrays(self.offsets, self.tokens.astype(np.int32))
        return pa.table({"tokens": column})


def write_array_record(path, records):
    """Writes the byte strings in `records`, and returns `path` as a string."""
    from array_record.python import array_record_module

    writer = array_record_module.ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()
    return str(path)


def write_sparse_megatron_files(prefix, lengths):
    """Writes a real index, and a sparse token file that uses no disk space."""
    document_count = len(lengths)
    version, uint16_code = 1, 8
    header = struct.pack(
        "<QBQQ", version, uint16_code, document_count, document_count + 1
    )
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + header)
        file.write(lengths.astype("<i4").data)
        file.write((2 * (lengths.cumsum(dtype=np.int64) - lengths)).data)
        file.write(np.arange(document_count + 1).data)
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * lengths.sum(dtype=np.int64))


def write_large_megatron_files(prefix, lengths):
    """Writes random tokens directly, because Megatron's builder would take an hour."""
    write_sparse_megatron_files(prefix, lengths)
    tokens = np.memmap(f"{prefix}.bin", np.uint16, "r+")
    chunk = np.random.default_rng(0).integers(1, EOS_ID, 2**24, np.uint16)
    for start in range(0, len(tokens), len(chunk)):
        tokens[start : start + len(chunk)] = chunk[: len(tokens) - start]
    tokens[lengths.cumsum() - 1] = EOS_ID
    tokens.flush()


def import_megatron_module(name):
    """Returns `megatron.core.datasets.<name>`.

    The first import keeps its callers' stack frames alive, and so any file that they
    map. Call this before opening a file that must be evicted from the page cache.
    """
    # Megatron warns about each optional GPU library that is missing.
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(f"megatron.core.datasets.{name}")
