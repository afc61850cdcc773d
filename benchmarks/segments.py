"""Segment IDs and attention costs of rows, for the benchmarks of the training step."""

import numpy as np

import grain_packing as gp
from benchmarks.workloads import ListIterDataset


def pack_segment_ids(lengths, row_length):
    """Returns the `[B, L]` IDs of the full rows that concat-then-split gives."""
    elements = [{"x": np.ones(length, np.int8)} for length in lengths]
    rows = gp.ConcatThenSplitIterDataset(
        ListIterDataset(elements), length_struct={"x": row_length}
    )
    return np.stack([row["x_segment_ids"] for row in rows if row["x"].all()])


def compute_attention_fractions(segment_ids):
    """Returns `sum(segment_length²) / L²` for each row."""
    return np.array(
        [((np.bincount(ids)[1:] / ids.size) ** 2).sum() for ids in segment_ids]
    )
