"""The segments of packed rows or batches, and their statistics."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
import tqdm

from grain_packing._src.core import arguments
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.schema import SEGMENT_IDS

RowsOrBatches = Mapping[str, Any] | Iterable[Mapping[str, Any]]
# Segment IDs by feature name, each of shape `[row_count, length]`.
IdBatch = dict[str, Array]
# Small batches are concatenated to about this many tokens, to amortize NumPy calls.
_COUNT_CHUNK_SIZE = 2**16


class Segment(NamedTuple):
    """Consecutive tokens with the same segment ID. Padding has ID 0."""

    id: int
    start: int
    length: int


def read_segment_ids(rows: RowsOrBatches, limit: int | None) -> Iterator[IdBatch]:
    """Yields the segment IDs of each batch in `rows`, for at most `limit` rows."""
    remaining = None if limit is None else arguments.check_integer("limit", limit)
    batches: Iterable[Any] = [rows] if isinstance(rows, Mapping) else rows
    if isinstance(rows, grain.MapDataset):
        # The default iterator starts threads that prefetch far past `limit`.
        batches = rows.to_iter_dataset(grain.ReadOptions(0, 0))
    for batch in batches:
        id_batch = _extract_segment_ids(batch)
        if remaining is not None:
            id_batch = {name: ids[:remaining] for name, ids in id_batch.items()}
            remaining -= len(next(iter(id_batch.values())))
        yield id_batch
        if remaining == 0:
            return


def read_segments(
    rows: RowsOrBatches, limit: int, feature: str | None
) -> dict[str, list[list[Segment]]]:
    """Returns the segments of each row, for `feature` or, if None, all features."""
    segments: dict[str, list[list[Segment]]] = {}
    for id_batch in read_segment_ids(rows, limit):
        names = list(id_batch) if feature is None else [feature]
        arguments.check_subset(
            "feature", names, "the features with segment IDs", id_batch
        )
        for name in names:
            segments.setdefault(name, []).extend(map(_find_segments, id_batch[name]))
    return segments


def escape_name(name: str) -> str:
    """Escapes control characters in `name`, which a terminal would interpret."""
    return name if name.isprintable() else repr(name)


def _extract_segment_ids(batch: Any) -> IdBatch:
    keys = list(batch) if isinstance(batch, Mapping) else []
    id_batch = {
        key.removesuffix(SEGMENT_IDS): np.asarray(batch[key])
        for key in keys
        if isinstance(key, str) and key.endswith(SEGMENT_IDS)
    }
    if not id_batch:
        actual = f"a dict with {keys}" if keys else type(batch).__name__
        raise ValueError(
            "rows must hold packed rows or batches, with a key that ends in "
            f"{SEGMENT_IDS!r}, but got {actual}. Pass the output of a packer."
        )
    return {name: ids.reshape(-1, ids.shape[-1]) for name, ids in id_batch.items()}


def _find_segments(ids: Array) -> list[Segment]:
    offsets = [0, *((ids[1:] != ids[:-1]).nonzero()[0] + 1).tolist(), len(ids)]
    spans = itertools.pairwise(offsets)
    return [Segment(ids.item(start), start, stop - start) for start, stop in spans]


@dataclasses.dataclass(frozen=True)
class FeatureSummary:
    """The statistics of one feature.

    Attributes:
        length: The row length.
        tokens: The number of tokens in all rows, excluding padding.
        padding: The fraction of positions that are padding, from 0 to 1.
        mean_segments: The mean number of segments per row.
        max_segments: The highest segment ID: the smallest limit that fits every row.
    """

    length: int
    tokens: int
    padding: float
    mean_segments: float
    max_segments: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summarize`. It prints as a table.

    Attributes:
        rows: The number of rows read.
        features: The statistics of each feature that has segment IDs.
        reached_limit: Whether reading stopped at `limit`, so more rows may follow.
    """

    rows: int
    features: dict[str, FeatureSummary]
    reached_limit: bool

    def __repr__(self) -> str:
        table = [("feature", "length", "tokens", "padding", "segments/row", "most")]
        table += [
            (
                escape_name(name),
                f"{summary.length:,}",
                f"{summary.tokens:,}",
                f"{summary.padding:.2%}",
                f"{summary.mean_segments:.1f}",
                f"{summary.max_segments:,}",
            )
            for name, summary in self.features.items()
        ]
        title = f"{self.rows:,} row" if self.rows == 1 else f"{self.rows:,} rows"
        if self.reached_limit:
            title += " (the limit)"
        return f"{title}\n{format_table(table)}"


def format_table(table: Sequence[Sequence[str]], label_count: int = 1) -> str:
    """Left-aligns the first `num_labels` columns, and right-aligns the rest."""
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = []
    for cells in table:
        labels = map(str.ljust, cells[:label_count], widths)
        values = map(str.rjust, cells[label_count:], widths[label_count:])
        lines.append("  ".join([*labels, *values]))
    return "\n".join(lines)


def summarize(rows: RowsOrBatches, *, limit: int | None = 10_000) -> Summary:
    """Counts tokens, padding and segments in rows packed by this package or Grain.

    On a terminal, it shows a progress bar after one second.

    >>> summarize([{"x_segment_ids": [1, 1, 2, 2]}, {"x_segment_ids": [1, 0, 0, 0]}])
    2 rows
    feature  length  tokens  padding  segments/row  most
    x             4       5   37.50%           1.5     2

    Args:
        rows: A dataset or other iterable of rows or batches, or one row or batch.
        limit: The maximum number of rows to read, or None for all.
    """
    row_count = 0
    # Per feature: position, token and segment counts, maximum ID, maximum row length.
    totals: dict[str, Array] = {}
    with tqdm.tqdm(
        total=limit, unit=" rows", delay=1, disable=None, leave=False
    ) as progress_bar:
        for chunk in _coalesce_batches(read_segment_ids(rows, limit)):
            for name, ids in chunk.items():
                total = totals.setdefault(name, np.zeros(5, np.int64))
                is_token = ids != 0
                is_start = is_token[:, 1:] & (ids[:, 1:] != ids[:, :-1])
                segment_count = np.count_nonzero(is_start)
                segment_count += np.count_nonzero(is_token[:, :1])
                total[:3] += ids.size, np.count_nonzero(is_token), segment_count
                total[3:] = np.maximum(total[3:], (ids.max(), ids.shape[1]))
            row_count += len(ids)
            progress_bar.update(len(ids))
    features = {}
    for name, total in totals.items():
        position_count, token_count, segment_count, max_id, length = total.tolist()
        padding = 1 - token_count / position_count
        features[name] = FeatureSummary(
            length, token_count, padding, segment_count / row_count, max_id
        )
    return Summary(row_count, features, row_count == limit)


def _coalesce_batches(batches: Iterator[IdBatch]) -> Iterator[IdBatch]:
    pending: list[IdBatch] = []
    shapes, token_count = None, 0
    for batch in batches:
        previous, shapes = shapes, [(name, ids.shape) for name, ids in batch.items()]
        if pending and (token_count >= _COUNT_CHUNK_SIZE or shapes != previous):
            yield _concatenate_batches(pending)
            pending, token_count = [], 0
        pending.append(batch)
        token_count += next(iter(batch.values())).size
    if pending:
        yield _concatenate_batches(pending)


def _concatenate_batches(batches: list[IdBatch]) -> IdBatch:
    return {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
