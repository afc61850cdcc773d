"""Maps the row indices of a mixture to corpora, in closed form.

The corpora are the leaves of a Huffman tree of their weights. Of a node's first n rows,
its left child gets its share, rounded. Each node adds at most half a row of error, and
weights grow at least as fast as the Fibonacci numbers towards the root, so a corpus
stays within 1.7 rows of its exact share.

Saved positions are row indices, so this mapping must never change.
"""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import compute_offsets, group_indices, multiply_divmod

# Weights are scaled to this sum, so that only their ratios matter.
_TOTAL_WEIGHT = 2**59


class Stage(NamedTuple):
    """A row count, and the positive weights of its corpora, by corpus index."""

    row_count: int
    weights: dict[int, int]

    @classmethod
    def from_weights(cls, row_count: int, weights: dict[int, Fraction]) -> Self:
        scale = _TOTAL_WEIGHT / sum(weights.values())
        scaled = {i: max(1, round(weights[i] * scale)) for i in sorted(weights)}
        return cls(row_count, scaled)


class MixtureSchedule:
    """The consecutive stages of a mixture.

    Attributes:
        stage_starts: `[stages + 1]`, the first row of each stage, then the row count.
        consumed_before: `[stages + 1, corpora]`, the rows consumed before each stage.
    """

    def __init__(self, stages: Sequence[Stage], corpus_count: int) -> None:
        row_counts = np.array([stage.row_count for stage in stages])
        self.stage_starts = compute_offsets(row_counts)
        self._trees = [_HuffmanTree(stage.weights) for stage in stages]
        self.consumed_before = np.zeros((len(stages) + 1, corpus_count), np.int64)
        for index, stage in enumerate(stages):
            self.consumed_before[index + 1] = self._count_consumed(
                index, stage.row_count
            )

    def find_stage(self, row_indices: Any) -> Any:
        """Returns the stage index of one row index, or of each in an array."""
        return self.stage_starts[1:-1].searchsorted(row_indices, "right")

    def locate_rows(self, row_indices: Array) -> tuple[Array, Array]:
        """Returns the corpus index of each row, and its row index in that corpus."""
        corpus_indices = np.empty_like(row_indices)
        corpus_rows = np.empty_like(row_indices)
        stage_indices = self.find_stage(row_indices)
        for group in group_indices(stage_indices):
            stage_index = stage_indices[group[0]]
            stage_rows = row_indices[group] - self.stage_starts[stage_index]
            corpora, offsets = self._trees[stage_index].locate_rows(stage_rows)
            corpus_indices[group] = corpora
            corpus_rows[group] = self.consumed_before[stage_index, corpora] + offsets
        return corpus_indices, corpus_rows

    def count_consumed_rows(self, stop_row: int) -> Array:
        """Returns the number of rows consumed from each corpus before `stop_row`."""
        index = int(self.find_stage(stop_row))
        return self._count_consumed(index, stop_row - self.stage_starts.item(index))

    def _count_consumed(self, stage_index: int, stage_row_count: int) -> Array:
        counts = self.consumed_before[stage_index].copy()
        tree = self._trees[stage_index]
        counts[tree.corpus_indices] += tree.count_leaf_rows(stage_row_count)
        return counts


class _HuffmanTree:
    """The tree of one stage. In the node arrays, the leaves are first, the root last.

    A leaf is its own left child, so that rows which have reached a leaf stay there.
    """

    def __init__(self, corpus_weights: dict[int, int]) -> None:
        self.corpus_indices = np.array(list(corpus_weights))
        weights = list(corpus_weights.values())
        children = [(leaf, leaf) for leaf in range(len(weights))]
        # Ties go to the earlier node, and so to the first corpus name.
        heap = sorted(zip(weights, range(len(weights))))
        while len(heap) > 1:
            left_weight, left = heapq.heappop(heap)
            right_weight, right = heapq.heappop(heap)
            heapq.heappush(heap, (left_weight + right_weight, len(weights)))
            weights.append(left_weight + right_weight)
            children.append((left, right))
        self._weights = np.array(weights)
        self._left, self._right = np.array(children).T

    def locate_rows(self, rows: Array) -> tuple[Array, Array]:
        """Returns each row's corpus index, and that corpus's count of earlier rows."""
        nodes = np.full(len(rows), len(self._weights) - 1)
        while nodes.max() >= len(self.corpus_indices):
            left = self._left[nodes]
            left_weight, weight = self._weights[left], self._weights[nodes]
            left_counts, remainder = multiply_divmod(
                rows, left_weight, weight, weight // 2
            )
            # A row goes left if it increments the row count of the left child.
            is_left = remainder + left_weight >= weight
            rows = np.where(is_left, left_counts, rows - left_counts)
            nodes = np.where(is_left, left, self._right[nodes])
        return self.corpus_indices[nodes], rows

    def count_leaf_rows(self, row_count: int) -> list[int]:
        """Returns how many of the first `row_count` rows belong to each leaf."""
        weights = self._weights.tolist()
        lefts, rights = self._left.tolist(), self._right.tolist()
        counts = [0] * (len(weights) - 1) + [row_count]
        for node in reversed(range(len(self.corpus_indices), len(weights))):
            left, weight = lefts[node], weights[node]
            counts[left] = (counts[node] * weights[left] + weight // 2) // weight
            counts[rights[node]] = counts[node] - counts[left]
        return counts[: len(self.corpus_indices)]
