"""Fingerprints the rows of a pipeline before an index, and no later ones.

Each dataset passes to its inputs the number of their elements that it has read. So a
fingerprint changes at few indices, and never changes back.
"""

import bisect
import dataclasses
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
import xxhash

from grain_packing._src.checkpoint.row_fingerprint import RowFingerprint
from grain_packing._src.core import fill, fingerprints
from grain_packing._src.core.feature_spec import (
    LOSS_MASK,
    Array,
    FeatureValueError,
    to_array,
)
from grain_packing._src.core.interfaces import Prefix
from grain_packing._src.grain_adapter import prefixes
from grain_packing._src.grain_adapter.index_maps import SliceMap
from grain_packing._src.grain_adapter.nodes import DatasetNode, Operation
from grain_packing._src.grain_adapter.parser import IndexedPipeline, parse_pipeline
from grain_packing._src.random_access.row_source import (
    BuiltinRowSource,
    encode_for_digest,
)
from grain_packing._src.random_access.views import (
    RowIndexMapDataset,
    RowMapDataset,
    iterate_builtin_sources,
)

# To find how long a fingerprint stays valid, probes lie this many times farther apart.
_PROBE_FACTOR = 16
# Enough for the probes, and for a binary search among the skipped ranges.
_MAX_CACHED_PREFIXES = 64

# Returns the elements at some indices.
type _ReadElements = Callable[[Array], Sequence[Any]]


class _Sampler:
    """Digests of the rows at 0 and at each power of two. Each row is read once."""

    def __init__(
        self, read: _ReadElements, row_limit: int, is_skipped: Callable[[int], bool]
    ) -> None:
        self._read = read
        self._row_limit = row_limit
        self._is_skipped = is_skipped
        self._digests: list[str] = []

    def compute_sample(self, stop: int) -> tuple[str, float]:
        """Returns the sample before `stop`, and the largest stop with that sample."""
        count = (min(stop, self._row_limit) - 1).bit_length() + 1
        positions = range(len(self._digests), count)
        rows = list(map(fingerprints.get_sampled_row, positions))
        kept_rows = [row for row in rows if not self._is_skipped(row)]
        elements = self._read(np.array(kept_rows)) if kept_rows else []
        digests = dict(zip(kept_rows, map(_hash_element, elements)))
        self._digests += [digests.get(row, fingerprints.SKIPPED_SAMPLE) for row in rows]
        next_row = fingerprints.get_sampled_row(count)
        max_stop = next_row if next_row < self._row_limit else math.inf
        return " ".join(self._digests[:count]), max_stop


class Fingerprinter:
    """One dataset of a pipeline, and its last fingerprint. It serves one thread."""

    def __init__(
        self,
        describe_prefix: prefixes.DescribePrefix,
        inputs: Sequence["Fingerprinter"],
        names: Sequence[str],
        sampler: _Sampler | None,
    ) -> None:
        """Inputs without `names` are identified by their index."""
        self._describe_prefix = describe_prefix
        self._inputs = inputs
        self._names = names
        self._sampler = sampler
        self._fingerprint = RowFingerprint()
        # `_fingerprint` is that of each stop from `_min_stop` to `_max_stop`.
        self._min_stop = 0
        self._max_stop: float = 0

    def compute_fingerprint(self, stop: int) -> RowFingerprint:
        """Identifies the elements before `stop`."""
        if not stop:
            return RowFingerprint()
        if self._min_stop <= stop <= self._max_stop:
            return self._fingerprint
        prefix = self._describe_prefix(stop)
        fingerprint = self._join_inputs(prefix)
        max_stop = self._find_max_stop(prefix, stop)
        if self._sampler is not None:
            sample, sample_stop = self._sampler.compute_sample(stop)
            fingerprint = fingerprint.add_fields({fingerprints.SAMPLE_FIELD: sample})
            max_stop = min(max_stop, sample_stop)
        self._max_stop = 0  # An interrupt must not leave a range with another's value.
        self._fingerprint = fingerprint
        self._min_stop = stop
        self._max_stop = max_stop
        return fingerprint

    def _join_inputs(self, prefix: Prefix) -> RowFingerprint:
        names = self._names or map(str, range(len(self._inputs)))
        corpora = {
            name: node.compute_fingerprint(stop)
            for name, node, stop in zip(names, self._inputs, prefix.input_stops)
            if stop
        }
        if len(corpora) == 1:
            # Whatever would join it with others has not yet decided any row.
            ((name, fingerprint),) = corpora.items()
            if self._names:
                labels = (name, *fingerprint.labels)
                fingerprint = dataclasses.replace(fingerprint, labels=labels)
        else:
            fingerprint = RowFingerprint(prefix.fields, corpora)
        if not prefix.operations:
            return fingerprint
        earlier = fingerprint.fields.get(fingerprints.OPERATIONS_FIELD)
        operations = " -> ".join(filter(None, [earlier, *prefix.operations]))
        return fingerprint.add_fields({fingerprints.OPERATIONS_FIELD: operations})

    def _find_max_stop(self, prefix: Prefix, stop: int) -> float:
        """Returns a stop up to which neither `prefix` nor an input changes."""
        if not self._inputs:
            return math.inf
        limits = [
            node._max_stop if input_stop else 0
            for node, input_stop in zip(self._inputs, prefix.input_stops)
        ]
        max_stop = stop
        distance = _PROBE_FACTOR
        while stop + distance < sys.maxsize:
            probe = self._describe_prefix(stop + distance)
            is_same = probe._replace(input_stops=()) == prefix._replace(input_stops=())
            if not is_same or any(map(operator.gt, probe.input_stops, limits)):
                break
            max_stop = stop + distance
            distance *= _PROBE_FACTOR
        return max_stop


class _Context(NamedTuple):
    """What a dataset inherits from those that read it.

    Attributes:
        skip_boundaries: The start and stop of each skipped range of the last dataset.
        map_stop: Converts a stop in the last dataset to one in this dataset.
        is_sampled: Whether a dataset that reads this one is sampled already.
        source: If this dataset's elements are row indices, the source of those rows.
    """

    skip_boundaries: Sequence[int]
    map_stop: Callable[[int], int] = int
    is_sampled: bool = False
    source: BuiltinRowSource | None = None

    def is_skipped(self, row: int) -> bool:
        """It is exact unless a shuffle lies between this dataset and the last."""
        count = bisect.bisect_right(self.skip_boundaries, row, key=self.map_stop)
        return count % 2 == 1

    def enter_input(self, describe: prefixes.DescribePrefix, index: int) -> "_Context":
        def map_stop(last_stop: int) -> int:
            stop = self.map_stop(last_stop)
            return describe(stop).input_stops[index] if stop else 0

        return self._replace(map_stop=map_stop)


def make_fingerprinter(
    dataset: grain.MapDataset, skip_boundaries: Sequence[int]
) -> Fingerprinter:
    """`skip_boundaries` has the start and stop of each range of rows not to read."""
    return _visit_node(parse_pipeline(dataset), _Context(skip_boundaries))


def _visit_node(node: DatasetNode, context: _Context) -> Fingerprinter:
    dataset, inputs = node.dataset, node.inputs
    if isinstance(dataset, RowIndexMapDataset):
        return _visit_row_indices(node, context)
    if isinstance(dataset, RowMapDataset):
        inputs = [parse_pipeline(dataset.row_view.index_dataset)]
        if not dataset.has_custom_length:
            # Like a map, a subclass is taken to leave each row at its index.
            source = dataset.row_view.source
            return _visit_node(inputs[0], context._replace(source=source))
    describe = prefixes.get_prefix_function(node)
    sampler = None
    if not context.is_sampled and (describe is None or _needs_sample(node)):
        read = functools.partial(_read_elements, dataset, context.source)
        sampler = _Sampler(read, len(dataset), context.is_skipped)
        context = context._replace(is_sampled=True)
    if describe is None:
        input_lengths = [len(parent.dataset) for parent in inputs]
        describe = functools.partial(
            prefixes.describe_unknown, len(dataset), input_lengths
        )
    return _visit_inputs(describe, inputs, (), sampler, context)


def _needs_sample(node: DatasetNode) -> bool:
    """Returns whether to sample a known operation, in place of its inputs.

    Samples are taken as early in the pipeline as possible, so that a repeat or a
    mixture added later does not move them. Token rows have their own digest, and their
    options must be free to change, so nothing that may include them is sampled.
    """
    sources = iterate_builtin_sources(node)
    if node.operation in (Operation.MAP, Operation.FILTER):
        return not any(sources)
    if prefixes.keeps_first_indices(node):
        return False
    return all(source.sample_row_limit for source in sources)


def _visit_row_indices(node: DatasetNode, context: _Context) -> Fingerprinter:
    source, indices = node.dataset.source, node.dataset.indices
    index_map = SliceMap(indices.start, indices.step, len(indices), 0)
    describe = functools.partial(prefixes.describe_slice, index_map)
    context = context.enter_input(describe, 0)._replace(source=None)
    sampler = None
    if source.sample_row_limit and not context.is_sampled:
        read = functools.partial(_read_rows, source)
        sampler = _Sampler(read, source.sample_row_limit, context.is_skipped)
    names = source.corpus_names
    corpora = node.parents if names else []
    rows = _visit_inputs(source.describe_prefix, corpora, names, sampler, context)
    return Fingerprinter(describe, [rows], (), None)


def _visit_inputs(
    describe: prefixes.DescribePrefix,
    inputs: Sequence[DatasetNode],
    names: Sequence[str],
    sampler: _Sampler | None,
    context: _Context,
) -> Fingerprinter:
    if len(inputs) > 1:
        describe = functools.lru_cache(_MAX_CACHED_PREFIXES)(describe)
    fingerprinters = [
        _visit_node(node, context.enter_input(describe, index))
        for index, node in enumerate(inputs)
    ]
    return Fingerprinter(describe, fingerprinters, names, sampler)


def _read_elements(
    dataset: grain.MapDataset, source: BuiltinRowSource | None, indices: Array
) -> Sequence[Any]:
    if source is not None:
        return _read_rows(source, np.array([dataset[i] for i in indices.tolist()]))
    read_element = IndexedPipeline(dataset).node.read_elements(indices)
    return list(map(read_element, range(len(indices))))


def _read_rows(source: BuiltinRowSource, row_indices: Array) -> Sequence[Any]:
    return fill.split_into_rows(source.submit_rows(row_indices).result())


def _hash_element(element: Any) -> str:
    return xxhash.xxh32_hexdigest(b"".join(_encode_values(element)))


def _encode_values(value: Any) -> Iterator[bytes]:
    """Yields the numbers and texts in `value`, whatever their containers and dtypes."""
    if isinstance(value, Mapping):
        # A loss mask moves no token, so a run may gain, lose or change one.
        keys = sorted(value.keys() - {LOSS_MASK}, key=str)
        children = [value[key] for key in keys]
    else:
        try:
            yield encode_for_digest(to_array(value, allow_text=True))
            return
        except FeatureValueError:
            children = list(value) if isinstance(value, list | tuple) else []
    for child in children:
        yield from _encode_values(child)
