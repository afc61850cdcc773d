"""Caches the parts of an index, named tuples of arrays, in memory-mapped files.

A file is a JSON header, the arrays, and a checksum of both. It holds no pickle, so an
untrusted file in a shared directory cannot run code.
"""

import json
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import xxhash
from absl import logging

from grain_packing._src.core.errors import make_read_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fingerprints import INDEX_TYPE_NAMES
from grain_packing._src.core.spans import Spans
from grain_packing._src.io.local import write_atomically
from grain_packing._src.io.memory_map import MemoryRegion, MemorySpans, map_files
from grain_packing._src.planning import bin_packing, bin_packing_offline, concat_split
from grain_packing._src.random_access import epoch

# Increment this when a stored type changes, so that old files are not read.
_FILE_VERSION = 1
_STORED_TYPES: dict[str, Any] = {
    INDEX_TYPE_NAMES[stored_type.__name__]: stored_type
    for stored_type in (
        epoch.Epoch,
        epoch.LengthSummary,
        epoch.ExcludedElements,
        bin_packing.PackingItems,
        bin_packing_offline.ItemListIndex,
        bin_packing_offline.PatternIndex,
        concat_split.SplitPoints,
        concat_split.FeatureGroups,
        concat_split.UniformSplitIndex,
        concat_split.ScannedSplitIndex,
        concat_split.FullLengthSplitIndex,
    )
}
_HEADER_SIZE_BYTES = 8
_ALIGNMENT = 64
_CHECKSUM_BYTES = 16


class _CorruptIndexError(Exception):
    """An index file is truncated or modified, or was written under another name."""


def load_or_build[T](cache_dir: str | None, name: str, build: Callable[[], T]) -> T:
    """Returns the result of `build`, memory-mapped. Plain tuples become lists.

    Without `cache_dir`, the file is anonymous and is freed with its arrays. With it,
    processes may race: each writes identical bytes, and renames them atomically.
    """
    name = f"{name}.v{_FILE_VERSION}"
    if cache_dir is None:
        return _map_temporary_file(name, build())
    path = os.path.join(cache_dir, name)
    try:
        return _read_index_file(path, name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (_CorruptIndexError, OSError) as error:
        logging.warning("Cannot read index file %r (%r). Rebuilding it.", path, error)
    value = build()
    try:
        with write_atomically(path) as file:
            write_index_file(file, name, value)
            return _read_index_file(file.fileno(), name)
    except OSError as error:
        message = "cache_dir %r cannot be written (%s), so %s is local to this process."
        logging.warning(message, cache_dir, error, name)
        return _map_temporary_file(name, value)


def _map_temporary_file[T](name: str, value: T) -> T:
    try:
        with tempfile.TemporaryFile() as file:
            write_index_file(file, name, value)
            return _read_index_file(file.fileno(), name)
    except OSError as error:
        # The temporary directory is often on the same full disk as `cache_dir`.
        logging.warning("Cannot write %s (%s), so it stays in memory.", name, error)
        return value


def write_index_file(file: IO[bytes], name: str, value: Any) -> None:
    arrays: dict[int, Array] = {}
    tree = _encode_value(value, arrays)
    specs = [(array.dtype.str, len(array)) for array in arrays.values()]
    header = json.dumps({"name": name, "arrays": specs, "value": tree}).encode()
    header_size = len(header).to_bytes(_HEADER_SIZE_BYTES, "little")
    buffers = [np.ascontiguousarray(array).data for array in arrays.values()]
    checksum = xxhash.xxh3_128()
    for buffer in (memoryview(header_size + header), *buffers):
        padding = bytes(-buffer.nbytes % _ALIGNMENT)
        for data in (buffer, padding):
            checksum.update(data)
            file.write(data)
    file.write(checksum.digest())
    file.flush()


def _read_index_file(path_or_descriptor: str | int, name: str) -> Any:
    """Returns the value written as `name`. Its arrays are views of the file."""
    mapping = map_files([path_or_descriptor])
    data = mapping.get_file(0)
    whole_file = Spans(None, np.zeros(1, np.int64), np.array([len(data)]))
    if mapping.may_fail and not MemorySpans([MemoryRegion(data)], whole_file).load():
        raise make_read_error([name])
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_128_digest(body.data) != checksum.tobytes() or not len(body):
        raise _CorruptIndexError("checksum mismatch")
    stop = _HEADER_SIZE_BYTES + int.from_bytes(body[:_HEADER_SIZE_BYTES], "little")
    header = json.loads(body[_HEADER_SIZE_BYTES:stop].tobytes())
    if header["name"] != name:
        raise _CorruptIndexError(f"written as {header['name']}, not as {name}")
    arrays = []
    for dtype, size in header["arrays"]:
        start = stop + -stop % _ALIGNMENT
        stop = start + size * np.dtype(dtype).itemsize
        arrays.append(body[start:stop].view(dtype))
    return _decode_value(header["value"], arrays)


def _encode_value(value: Any, arrays: dict[int, Array]) -> Any:
    """Returns `value` as JSON data, and adds its arrays to `arrays`, keyed by `id`."""
    if isinstance(value, np.ndarray):
        arrays[id(value)] = value
        return {"array": list(arrays).index(id(value))}
    if not isinstance(value, list | tuple):
        return value
    items = [_encode_value(item, arrays) for item in value]
    if hasattr(value, "_fields"):
        return {"kind": INDEX_TYPE_NAMES[type(value).__name__], "fields": items}
    return items


def _decode_value(tree: Any, arrays: list[Array]) -> Any:
    if isinstance(tree, list):
        return [_decode_value(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "array" in tree:
        return arrays[tree["array"]]
    return _STORED_TYPES[tree["kind"]](*_decode_value(tree["fields"], arrays))
