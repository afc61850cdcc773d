"""One reader's shard of Parquet files, local or in object storage, as rows by index.

Each epoch orders the row groups, and each reader takes an equal, contiguous range of
their rows. So every row has one reader, however few the files, and a stream position
is one integer.

    groups    | 3       | 0   | 2         | 1     |     in this epoch's order
    readers   | first            | second         |
"""

import functools
import io
import sys
from collections.abc import Iterator, Sequence, Set
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from grain_packing._src.core.concurrency import (
    ProcessLocal,
    Promise,
    call_uninterrupted,
)
from grain_packing._src.core.errors import StorageError, make_file_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import ColumnSource, ColumnTable
from grain_packing._src.core.plan import compute_offsets, make_permutation
from grain_packing._src.core.prefetch import Prefetcher, Submission
from grain_packing._src.io.files import File, StorageOptions, open_files, stream_ranges
from grain_packing._src.io.local import LocalFile
from grain_packing._src.io.paths import FileNaming, open_paths
from grain_packing._src.sources import arrow_table, format_detection, splits

# Checkpoints depend on this value.
_MIN_WINDOW_BYTES = 2**20
_MAX_CACHED_FOOTERS = 64
# Reading a row group from object storage is mostly waiting.
_REMOTE_THREAD_COUNT = 16
# Most footers fit in a tail of this size, whose last 8 bytes give the footer's size.
_TAIL_BYTES = 2**16
_FOOTER_CHUNK_SIZE = 256
_NAMING = FileNaming((".parquet", ".parq", ".pq"), splits.check_parquet_split)


class ParquetMetadata(NamedTuple):
    """The columns and the row groups of all files.

    Attributes:
        files: The files, in order.
        schema: The columns to decode, in types that hold the values of every file.
        group_offsets: `[files + 1]`, the index of each file's first row group.
        group_sizes: `[groups]`, the number of rows in each row group.
        mean_group_bytes: The mean uncompressed size of a row group.
    """

    files: list[File]
    schema: Any
    group_offsets: Array
    group_sizes: Array
    mean_group_bytes: int

    def locate_group(self, group_index: int) -> tuple[File, int]:
        """Returns the file that holds a row group, and the group's index within it."""
        file_index = self.group_offsets[1:].searchsorted(group_index, "right")
        return self.files[file_index], group_index - self.group_offsets.item(file_index)


class ParquetShard(NamedTuple):
    """The range `rows` of each epoch's order, with `ParquetIterDataset`'s options."""

    metadata: ParquetMetadata
    seed: int | None
    mixed_group_count: int
    num_epochs: int | None
    rows: range

    @property
    def window_group_count(self) -> int:
        min_count = 1 if self.seed is None else self.mixed_group_count
        return max(min_count, _MIN_WINDOW_BYTES // self.metadata.mean_group_bytes)


class _EpochPlan(NamedTuple):
    """A reader's row groups in order, and their `[groups + 1]` offsets in the epoch."""

    epoch: int
    group_indices: Array
    row_offsets: Array


class _Window(NamedTuple):
    """Row groups that are decoded, and with a seed shuffled, together.

    Attributes:
        first_index: The index of the window's first row in the stream.
        epoch: The epoch that the window belongs to.
        group_indices: The row groups, in order.
        row_offset: The row of the epoch at which the first row group starts.
        rows: The rows of the epoch that the window gives.
    """

    first_index: int
    epoch: int
    group_indices: list[int]
    row_offset: int
    rows: range


class _DecodedWindow(NamedTuple):
    first_index: int
    rows: arrow_table.ArrowRows


class ParquetRows(ColumnSource):
    """The rows of a shard. It decodes one window at a time, so read it sequentially."""

    def __init__(self, shard: ParquetShard) -> None:
        self._decoder = _WindowDecoder(shard)
        self._prefetcher = Prefetcher(self._decoder.submit_window, depth=1)
        self._window: _DecodedWindow | None = None

    def __len__(self) -> int:
        return self._decoder.row_count

    def __getitem__(self, index: int) -> dict[str, Any]:
        first_index, rows = self._get_window(index)
        return rows[index - first_index]

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        first_index, rows = self._get_window(indices.item(0))
        return rows.locate_columns(indices - first_index, features)

    def count_available(self, index: int) -> int:
        first_index, rows = self._get_window(index)
        return first_index + len(rows) - index

    def stop_prefetch(self) -> None:
        # May run at interpreter exit, so it only drops references and uses no global.
        self._prefetcher.clear()
        self._decoder.executor.reset()

    def _get_window(self, index: int) -> _DecodedWindow:
        window = self._window
        if window is None or not 0 <= index - window.first_index < len(window.rows):
            # Free the previous window before decoding another.
            window = self._window = None
            first_index = self._decoder.locate_window(index).first_index
            window = self._window = self._prefetcher.get_result(first_index)
        return window


class _WindowDecoder:
    """Decodes windows on a thread, since pyarrow releases the GIL.

    It must not refer to its prefetcher: a cycle would delay freeing the thread.
    """

    def __init__(self, shard: ParquetShard) -> None:
        self.row_count = sys.maxsize if shard.rows else 0
        if shard.num_epochs is not None:
            self.row_count = min(sys.maxsize, len(shard.rows) * shard.num_epochs)
        self.executor = ProcessLocal(
            functools.partial(futures.ThreadPoolExecutor, 1, "grain-packing-parquet")
        )
        self._shard = shard
        self._plan: _EpochPlan | None = None
        self._get_footer = functools.lru_cache(_MAX_CACHED_FOOTERS)(_read_footer)

    def locate_window(self, index: int) -> _Window:
        shard_rows = self._shard.rows
        epoch, offset = divmod(index, len(shard_rows))
        if self._plan is None or self._plan.epoch != epoch:
            self._plan = _plan_epoch(self._shard, epoch)
        _, group_indices, row_offsets = self._plan
        group_count = self._shard.window_group_count
        plan_index = int(row_offsets[1:].searchsorted(shard_rows[offset], "right"))
        start = plan_index // group_count * group_count
        stop = min(start + group_count, len(group_indices))
        start_row, stop_row = row_offsets.item(start), row_offsets.item(stop)
        rows = range(max(start_row, shard_rows.start), min(stop_row, shard_rows.stop))
        first_index = epoch * len(shard_rows) + rows.start - shard_rows.start
        window_groups = group_indices[start:stop].tolist()
        return _Window(first_index, epoch, window_groups, start_row, rows)

    def submit_window(self, first_index: int) -> Submission[_DecodedWindow]:
        window = self.locate_window(first_index)
        promise = Promise[_DecodedWindow]()
        submit = self.executor.get().submit
        call_uninterrupted(submit, promise.run, self._decode_window, window)
        stop_index = first_index + len(window.rows)
        return promise, stop_index if stop_index < self.row_count else None

    def _decode_window(self, window: _Window) -> _DecodedWindow:
        metadata, seed = self._shard.metadata, self._shard.seed
        order = np.arange(window.rows.start, window.rows.stop) - window.row_offset
        if seed is not None:
            window_seed = [seed, window.epoch, window.rows.start + 1]
            order = order[make_permutation(len(order), window_seed)]
        if metadata.files[0].is_remote:
            with futures.ThreadPoolExecutor(_REMOTE_THREAD_COUNT) as pool:
                tables = list(pool.map(self._decode_group, window.group_indices))
        else:
            tables = list(map(self._decode_group, window.group_indices))
        describe_row = functools.partial(_describe_row, metadata, window, order)
        rows = arrow_table.ArrowRows(tables, metadata.schema, order, describe_row)
        return _DecodedWindow(window.first_index, rows)

    def _decode_group(self, group_index: int) -> Any:
        metadata = self._shard.metadata
        file, index_in_file = metadata.locate_group(group_index)
        footer = self._get_footer(file)
        return _read_row_group(file, footer, index_in_file, metadata.schema.names)


def _plan_epoch(shard: ParquetShard, epoch: int) -> _EpochPlan:
    order = shard.metadata.group_sizes.nonzero()[0]
    if shard.seed is not None:
        order = order[make_permutation(len(order), [shard.seed, epoch, 0])]
    offsets = compute_offsets(shard.metadata.group_sizes[order])
    first, last = offsets[1:].searchsorted([shard.rows[0], shard.rows[-1]], "right")
    return _EpochPlan(epoch, order[first : last + 1], offsets[first : last + 2])


def _describe_row(
    metadata: ParquetMetadata, window: _Window, order: Array, index: int
) -> str:
    """Returns the position in its file of row `order[index]` of the window's groups."""
    offsets = compute_offsets(metadata.group_sizes[window.group_indices])
    index_in_window = offsets[1:].searchsorted(order[index], "right")
    group_index = window.group_indices[index_in_window]
    file, index_in_file = metadata.locate_group(group_index)
    first_row = metadata.group_sizes[group_index - index_in_file : group_index].sum()
    row_index = first_row + order[index] - offsets[index_in_window]
    return f"row {row_index:,} of {file.name!r}"


def read_metadata(paths: Any, columns: Any, options: StorageOptions) -> ParquetMetadata:
    files, heads = open_paths(
        "paths", paths, _NAMING, options, lambda found: open_files(found.paths, options)
    )
    for file, head in zip(files, heads):
        description = format_detection.describe_format(file.name, head)
        if description is not None and not head.startswith(b"PAR1"):
            raise make_file_error(file.name, f"is not Parquet, but {description}.")
    schemas = []
    group_offsets = [0]
    group_sizes = []
    total_bytes = 0
    for file, footer in zip(files, _read_footers(files)):
        file_schema = footer.schema.to_arrow_schema()
        names = arrow_table.check_columns(columns, file_schema.names, repr(file.name))
        schemas.append(pa.schema(map(file_schema.field, names)))
        for group in map(footer.row_group, range(footer.num_row_groups)):
            group_sizes.append(group.num_rows)
            total_bytes += group.total_byte_size
        group_offsets.append(len(group_sizes))
    schema = arrow_table.unify_schemas(schemas, files)
    mean_bytes = max(1, total_bytes // max(1, len(group_sizes)))
    sizes = np.array(group_sizes, np.int64)
    return ParquetMetadata(files, schema, np.array(group_offsets), sizes, mean_bytes)


def _read_footer(file: File) -> Any:
    return next(_read_footers([file]))


def _read_footers(files: Sequence[File]) -> Iterator[Any]:
    """Yields the metadata of each file, fetching that of many files concurrently."""
    for start in range(0, len(files), _FOOTER_CHUNK_SIZE):
        chunk = files[start : start + _FOOTER_CHUNK_SIZE]
        tails = list(_read_tails(chunk, [_TAIL_BYTES] * len(chunk)))
        reread_sizes = list(map(_get_reread_size, chunk, tails))
        longer_tails = _read_tails(chunk, reread_sizes)
        for file, tail, longer_tail in zip(chunk, tails, longer_tails):
            try:
                yield parquet.read_metadata(pa.BufferReader(longer_tail or tail))
            except (OSError, pa.ArrowInvalid) as error:
                problem = f"has a corrupt footer ({error}). Copy or write it again."
                raise make_file_error(file.name, problem) from error


def _read_tails(files: Sequence[File], sizes: list[int]) -> Iterator[bytes]:
    sizes = [min(size, file.size) for file, size in zip(files, sizes)]
    ranges = [(file, file.size - size, size) for file, size in zip(files, sizes)]
    return map(bytes, stream_ranges(ranges))


def _get_reread_size(file: File, tail: bytes) -> int:
    """Returns the footer's size in bytes, or 0 if `tail` holds the whole footer."""
    if not tail.endswith(b"PAR1"):
        problem = "is truncated or is not Parquet: it has no footer."
        raise make_file_error(file.name, problem)
    footer_size = int.from_bytes(tail[-8:-4], "little") + 8
    return footer_size if footer_size > len(tail) else 0


def _read_row_group(file: File, footer: Any, index: int, columns: list[str]) -> Any:
    source: Any = file.name if isinstance(file, LocalFile) else _RemoteStream(file)
    try:
        with parquet.ParquetFile(
            source,
            metadata=footer,
            pre_buffer=file.is_remote,
            page_checksum_verification=True,
        ) as reader:
            # pyarrow uses one thread per column, so a single column gains nothing.
            table = reader.read_row_group(index, columns, use_threads=len(columns) > 1)
    except StorageError:
        raise
    except (OSError, pa.ArrowException) as error:
        _check_unchanged(file)
        raise make_file_error(
            file.name,
            f"is corrupt in row group {index:,} ({error}). Copy or write it again.",
        ) from error
    _check_unchanged(file)
    expected_count = footer.row_group(index).num_rows
    if table.num_rows != expected_count:
        raise make_file_error(
            file.name,
            f"is corrupt: row group {index:,} has {table.num_rows:,} rows, but the "
            f"footer declares {expected_count:,}. Copy or write it again.",
        )
    return table.select(columns)


def _check_unchanged(file: File) -> None:
    # Each response from object storage is checked on arrival.
    if isinstance(file, LocalFile):
        file.check_unchanged()


class _RemoteStream(io.RawIOBase):
    """A remote file as a seekable file object, for pyarrow."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        size = self._file.size
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: size}
        self._offset = origins[whence] + offset
        return self._offset

    def read(self, size: int = -1) -> bytes:
        remaining_size = self._file.size - self._offset
        size = remaining_size if size < 0 else min(size, remaining_size)
        data = self._file.read(self._offset, size)
        self._offset += len(data)
        return data.tobytes()
