"""Each path of `fill_rows` gives the rows that a loop over the pieces does."""

import numpy as np
import pytest

from grain_packing._src.core import fill
from grain_packing._src.core.feature_spec import FeatureSpec
from grain_packing._src.core.plan import Extent, Plan, compute_offsets
from grain_packing._src.core.ragged import Ragged
from grain_packing._src.core.schema import make_schema

PADDINGS = {"inputs": -1, "targets": -100}
PIECES_PER_ROW = 3


@pytest.mark.parametrize("dtype", ["u2", "i4", ">u4", "f4"])
@pytest.mark.parametrize("piece_size", [9, 900])
@pytest.mark.parametrize("padding_size", [0, 2, 200])
@pytest.mark.parametrize("row_count", [2, 40])
@pytest.mark.parametrize("stride", [1, 2])
def test_rows_equal_reference(dtype, piece_size, padding_size, row_count, stride):
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(2 * piece_size, [0.5, 0.4, 0.1], row_count)
    sizes[0] = [piece_size, 0, piece_size]
    sizes, length = sizes.ravel(), 2 * piece_size + padding_size
    starts = compute_offsets(sizes + rng.integers(1, 4, len(sizes)))
    buffers = [rng.integers(10, 50_000, stride * starts[-1]).astype(dtype)[::stride]]
    inputs = Ragged(buffers, None, starts[:-1], sizes)
    targets = Ragged(buffers, None, inputs.start + np.sign(sizes), sizes)
    pieces = {"inputs": inputs, "targets": targets}
    options = {"aligned_features": {"targets": "inputs"}, "padding_struct": PADDINGS}
    schema = make_schema({"inputs": length}, (), options)
    schema = schema.add_specs(dict.fromkeys(pieces, FeatureSpec(np.dtype(np.int32))))
    row_starts = np.arange(row_count + 1) * PIECES_PER_ROW
    plan = Plan(row_starts, np.arange(len(sizes)), [Extent(0 * sizes, sizes, sizes)])

    rows = fill.fill_rows(pieces, plan, schema)

    parts = {name: column.spans.get_slices(buffers) for name, column in pieces.items()}
    parts["inputs_positions"] = list(map(np.arange, sizes))
    parts["inputs_segment_ids"] = [
        np.full(size, 1 + index % PIECES_PER_ROW) for index, size in enumerate(sizes)
    ]
    assert rows.keys() == parts.keys()
    for name, values in parts.items():
        real_slots = np.concatenate(values).reshape(row_count, -1)
        padding = np.full((row_count, padding_size), PADDINGS.get(name, 0))
        assert rows[name].dtype == np.int32
        assert np.array_equal(rows[name], np.hstack([real_slots, padding]))
        assert not np.shares_memory(rows[name], buffers[0])
    assert not np.shares_memory(rows["inputs"], rows["targets"])
