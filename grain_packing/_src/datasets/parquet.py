"""Parquet files as a stream. pyarrow is imported only when a dataset is created."""

import copy
from typing import TYPE_CHECKING, Any

import grain
import xxhash

from grain_packing._src.core import arguments, fingerprints, interfaces
from grain_packing._src.core.interfaces import ColumnStream, HasSignature
from grain_packing._src.grain_adapter import compat
from grain_packing._src.io import files
from grain_packing._src.io.paths import Paths

if TYPE_CHECKING:
    from grain_packing._src.sources.parquet import ParquetRows


class ParquetIterDataset(compat.HasSpec, grain.IterDataset, ColumnStream, HasSignature):
    """The rows of Parquet files, one row group at a time. Requires the `arrow` extra.

    Elements are as in `ArrowDataSource`. Hosts and `mp_prefetch` workers get equal,
    disjoint shards of each epoch. The iterator's state is a row index.

    Args:
        paths: A path, a URL, a glob or a directory, or a list of those.
        columns: The name or names of the columns to read. No other column is decoded.
        seed: If set, each epoch shuffles the row groups, and the rows across
            `mixed_row_groups` or more of them. Pass the same seed on every host.
        num_epochs: The number of epochs, or None to repeat indefinitely.
        shard_options: This host's shard, as from `jax.get_shard_options`.
        mixed_row_groups: The minimum number of row groups shuffled together. Increase
            it for a corpus sorted by source. Twice as many row groups are in memory.
        storage_options: As for `MegatronDataSource`.
    """

    def __init__(
        self,
        paths: Paths,
        columns: str | list[str] | tuple[str, ...],
        *,
        seed: int | None = None,
        num_epochs: int | None = 1,
        shard_options: grain.sharding.ShardOptions | None = None,
        mixed_row_groups: int = 4,
        storage_options: files.StorageOptions | None = None,
    ) -> None:
        from grain_packing._src.sources.parquet import ParquetShard, read_metadata

        super().__init__()
        if seed is not None:
            seed = arguments.check_integer("seed", seed, minimum=0)
        if num_epochs is not None:
            num_epochs = arguments.check_integer("num_epochs", num_epochs)
        group_count = arguments.check_integer("mixed_row_groups", mixed_row_groups)
        options = files.check_storage_options(storage_options)
        metadata = read_metadata(paths, columns, options)
        rows = range(metadata.group_sizes.sum())
        if shard_options is not None:
            shard_count = shard_options.shard_count
            if shard_options.drop_remainder:
                rows = rows[: len(rows) - len(rows) % shard_count]
            rows = _get_shard_rows(rows, shard_options.shard_index, shard_count)
        self._shard = ParquetShard(metadata, seed, group_count, num_epochs, rows)

    def __iter__(self) -> grain.DatasetIterator:
        from grain_packing._src.sources.parquet import ParquetRows

        return _ParquetIterator(ParquetRows(self._shard))

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Restricts the rows to the shard of worker `sl.start` of `sl.step`."""
        rows = _get_shard_rows(self._shard.rows, sl.start or 0, sl.step or 1)
        self._shard = self._shard._replace(rows=rows)

    def get_signature(self) -> fingerprints.PipelineSignature:
        rows, seed = self._shard.rows, self._shard.seed
        group_sizes = self._shard.metadata.group_sizes
        # Files may be appended, but the rows after an earlier stop are another shard's.
        stop = rows.stop if rows.stop < group_sizes.sum() else fingerprints.PARQUET_END
        text = fingerprints.PARQUET_ROWS.format(start=rows.start, stop=stop)
        if seed is not None:
            digest = xxhash.xxh3_64_hexdigest(group_sizes.astype("<i8").tobytes())
            text += fingerprints.PARQUET_SHUFFLE.format(
                seed=seed, window_size=self._shard.window_group_count, digest=digest
            )
        return fingerprints.PipelineSignature(text)

    def make_unshuffled_copy(self) -> "ParquetIterDataset":
        all_rows = range(self._shard.metadata.group_sizes.sum())
        dataset = copy.copy(self)
        dataset._shard = self._shard._replace(seed=None, rows=all_rows)
        return dataset

    def make_element_spec(self) -> dict[str, Any]:
        from grain_packing._src.sources import arrow_column

        specs = {}
        for field in self._shard.metadata.schema:
            shape, dtype = arrow_column.get_shape_and_dtype(field.type)
            specs[field.name] = grain.experimental.ShapeDtypeStruct(shape, dtype)
        return specs

    def __repr__(self) -> str:
        shard = self._shard
        origin = files.describe_files([file.name for file in shard.metadata.files])
        return (
            f"ParquetIterDataset({origin}, columns={shard.metadata.schema.names}, "
            f"seed={shard.seed}, num_epochs={shard.num_epochs}, rows={shard.rows})"
        )


class _ParquetIterator(compat.ClosableIterator):
    def __init__(self, source: "ParquetRows") -> None:
        super().__init__()
        self.source = source
        self._length = len(source)
        self._index = 0

    def __next__(self) -> Any:
        self.check_open()
        if self._index == self._length:
            raise StopIteration
        element = self.source[self._index]
        self._index += 1
        return compat.get_statistics(self).record_output_spec(element)

    def get_state(self) -> dict[str, int]:
        return {"next_index": self._index}

    def set_state(self, state: dict[str, int]) -> None:
        self._index = interfaces.parse_next_index(state, self._length)

    def close(self) -> None:
        # May run at interpreter exit, so it uses no global.
        self.source.stop_prefetch()
        super().close()

    def __str__(self) -> str:
        return "ParquetIterator"


def _get_shard_rows(rows: range, index: int, count: int) -> range:
    return rows[len(rows) * index // count : len(rows) * (index + 1) // count]
