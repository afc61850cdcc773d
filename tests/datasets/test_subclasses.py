"""A subclass's own rows reach the user through every operation."""

import grain
import numpy as np
import pytest

import grain_packing as gp
from tests.helpers import get_state_after, make_map_dataset, to_comparable

OPERATIONS = {
    "shuffle": lambda rows: rows.shuffle(0),
    "repeat": lambda rows: rows.repeat(2),
    "slice": lambda rows: rows[1::2],
    "batch": lambda rows: rows.batch(2),
    "shuffle and batch": lambda rows: rows.shuffle(0).batch(2),
    "global batches": lambda rows: gp.GlobalBatchIterDataset(rows[:4], 2),
    "mixture": lambda rows: gp.MixtureMapDataset({"a": rows[:4]}, [(4, {"a": 1})]),
}
PACKER_OPTIONS = {"lengths": [4] * 12, "length_struct": {"x": 8}}


def add_marker(row):
    return row | {"marker": np.int32(7)}


@pytest.fixture(params=["token rows", "indexed", "mixture"])
def constructor(request, tmp_path):
    """Returns a public class of rows, and a function that instantiates a subclass."""
    np.save(tmp_path / "a.npy", np.arange(1, 49))
    elements = make_map_dataset([{"x": [n] * 4} for n in range(12)])
    return {
        "token rows": (gp.TokenRowsMapDataset, lambda cls: cls(tmp_path, length=8)),
        "indexed": (gp.BinPackMapDataset, lambda cls: cls(elements, **PACKER_OPTIONS)),
        "mixture": (
            gp.MixtureMapDataset,
            lambda cls: cls({"a": elements}, [(6, {"a": 1})]),
        ),
    }[request.param]


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_getitem_override_is_kept(constructor, operation):
    base, instantiate = constructor

    class MarkedRows(base):
        def __getitem__(self, index):
            row = super().__getitem__(index)
            return row if isinstance(index, slice) else add_marker(row)

    expected = operation(instantiate(base).map(add_marker))
    assert to_comparable(operation(instantiate(MarkedRows))) == to_comparable(expected)


def test_len_override_is_kept(constructor):
    base, instantiate = constructor

    class ShortRows(base):
        def __len__(self):
            return 2

    rows = instantiate(ShortRows)
    assert (len(rows.shuffle(0)), len(rows.repeat(2)), len(rows.batch(2))) == (2, 4, 1)


def test_subclass_without_overrides_keeps_the_methods_of_its_base(constructor):
    base, instantiate = constructor
    assert isinstance(instantiate(type("PlainRows", (base,), {})).shuffle(0), base)


def test_iter_override_of_a_streaming_packer_is_kept_by_batch():
    elements = make_map_dataset([{"x": [n] * 4} for n in range(12)])

    class MarkedRows(gp.ConcatThenSplitIterDataset):
        def __iter__(self):
            rows = gp.ConcatThenSplitIterDataset(elements, length_struct={"x": 8})
            return rows.map(add_marker).__iter__()

    rows = MarkedRows(elements, length_struct={"x": 8})
    expected = grain.IterDataset.batch(rows, 2)
    assert to_comparable(rows.batch(2)) == to_comparable(expected)


@pytest.mark.parametrize("name", ["shuffle", "repeat", "slice"])
def test_override_leaves_the_checkpoint_of_a_view_unchanged(constructor, name):
    base, instantiate = constructor

    class LoggedRows(base):
        def __getitem__(self, index):
            return super().__getitem__(index)

    views = [OPERATIONS[name](instantiate(cls)).repeat(2) for cls in (base, LoggedRows)]
    states = [get_state_after(gp.GlobalBatchIterDataset(rows, 2), 1) for rows in views]
    assert states[0] == states[1]


def test_worker_slices_of_a_view_cover_the_overridden_rows(constructor):
    base, instantiate = constructor

    class IndexedRows(base):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"index": np.int32(index)}

    actual = []
    for worker_index in range(2):
        view = instantiate(IndexedRows).shuffle(0)
        view.set_slice(slice(worker_index, None, 2))
        actual += to_comparable(view[index] for index in range(3))
    expected = to_comparable(instantiate(IndexedRows))
    assert sorted(actual, key=lambda row: row["index"]) == expected
