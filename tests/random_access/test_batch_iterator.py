"""`rows.to_iter_dataset().batch(n)` has the batches and states of Grain's classes."""

import grain
import numpy as np
import pytest

import grain_packing as gp
from tests.helpers import (
    make_map_dataset,
    read_rows_and_states,
    restore_iterator,
    to_comparable,
)

DOCUMENTS = make_map_dataset([{"x": [n] * 3} for n in range(70)])


@pytest.fixture(params=["token rows", "view", "indexed"])
def rows(request, tmp_path):
    if request.param == "indexed":
        return gp.BinPackMapDataset(DOCUMENTS, lengths=[3] * 70, length_struct={"x": 7})
    np.save(tmp_path / "a.npy", np.arange(300) % 7)
    rows = gp.TokenRowsMapDataset(tmp_path, length=4, eos_id=0, seed=0)
    return rows.shuffle(0)[3:] if request.param == "view" else rows


def batch_with_grain(rows, size, **options):
    return grain.MapDataset.to_iter_dataset(rows).batch(size, **options)


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_batches_and_states_match_grain(rows, drop_remainder):
    actual = rows.to_iter_dataset().batch(8, drop_remainder=drop_remainder)
    expected = batch_with_grain(rows, 8, drop_remainder=drop_remainder)
    assert read_rows_and_states(actual) == read_rows_and_states(expected)
    assert str(actual) == str(expected)
    iterators = [restore_iterator(d, {"next_index": 5}) for d in (actual, expected)]
    iterators[0].start_prefetch()
    assert to_comparable(iterators[0]) == to_comparable(iterators[1])
    assert iterators[0].get_state() == iterators[1].get_state()


def test_reads_no_single_row(rows, monkeypatch):
    expected = to_comparable(rows.batch(8))
    monkeypatch.setattr(type(rows.row_view), "submit_row_list", None)
    iterator = iter(rows.to_iter_dataset().batch(8))
    iterator.start_prefetch()
    assert to_comparable(iterator) == expected


@pytest.mark.parametrize("sequential_slice", [False, True])
def test_workers_match_grain(tmp_path, sequential_slice):
    np.save(tmp_path / "a.npy", np.arange(300))
    rows = gp.TokenRowsMapDataset(tmp_path, length=4)
    batches = (
        rows.to_iter_dataset()
        .batch(8)
        .mp_prefetch(
            grain.MultiprocessingOptions(num_workers=2),
            sequential_slice=sequential_slice,
        )
    )
    parts = (rows[:38], rows[38:]) if sequential_slice else (rows[::2], rows[1::2])
    expected = [b for pair in zip(*(part.batch(8) for part in parts)) for b in pair]
    assert to_comparable(batches) == to_comparable(expected)


def test_batch_function_and_element_spec_match_grain(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40))
    rows = gp.TokenRowsMapDataset(tmp_path, length=4)
    assert list(rows.to_iter_dataset().batch(8, batch_fn=len)) == [8, 2]
    get_spec = grain.experimental.get_element_spec
    assert get_spec(rows.to_iter_dataset().batch(8)) == get_spec(
        batch_with_grain(rows, 8)
    )
