"""Index cache keys, cache directory maintenance, and pipeline parsing."""

import errno
import os
import threading
from unittest import mock

import grain
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import grain_packing as gp
from grain_packing._src.grain_adapter import parser
from grain_packing._src.random_access import index_cache
from tests.grain_adapter.test_grain_versions import import_grain_module
from tests.helpers import (
    RecordingSource,
    ScriptedIterDataset,
    concat_split,
    get_column,
    get_tokens,
    make_map_dataset,
    make_random_documents,
    needs_grain_19,
    restore_iterator,
    to_comparable,
)

DOCUMENTS = make_random_documents(200, 9)


@pytest.fixture
def documents(tmp_path):
    np.save(
        tmp_path / "a.npy",
        np.concatenate([[*element["x"], 0] for element in DOCUMENTS]),
    )
    return make_map_dataset(
        gp.TokenDataSource(tmp_path / "a.npy", eos_id=0, feature="x")
    )


def pack_indexed(parent, **options):
    return gp.ConcatThenSplitMapDataset(parent, length_struct={"x": 16}, **options)


@pytest.mark.parametrize(
    "make_parent",
    [
        lambda ds, n: grain.MapDataset.mix([ds.repeat(n).shuffle(2), ds]),
        lambda ds, n: ds.shuffle(n),
        lambda ds, n: ds[:n].repeat(reseed_each_epoch=False)[:50],
        lambda ds, n: ds[n:][:50],
        lambda ds, n: grain.MapDataset.mix([ds, ds[::-1]], [1, n])[:50],
    ],
)
def test_different_parents_of_equal_length_use_separate_indices(
    documents, make_parent, tmp_path
):
    for n in 3, 5:
        cached = pack_indexed(make_parent(documents, n), cache_dir=tmp_path / "index")
        uncached = pack_indexed(make_parent(documents, n))
        assert (cached.fingerprint, to_comparable(cached)) == (
            uncached.fingerprint,
            to_comparable(uncached),
        )


def test_released_fingerprints_are_stable():
    parent = make_map_dataset([{"x": [1] * length} for length in (3, 1, 2)])
    options = {"lengths": [3, 1, 2], "length_struct": {"x": 4}, "seed": 5}
    assert [
        gp.ConcatThenSplitMapDataset(parent, **options).fingerprint,
        gp.BinPackMapDataset(parent, num_epochs=2, **options).fingerprint,
    ] == [
        "6c6f32725134c9ba1ddc42add8eafb75-0-1",
        "12031775db6acedca67663b36c7f5cc3-2-1",
    ]


def test_view_repr_is_stable_and_describes_operations(documents):
    def get_view_reprs():
        rows = pack_indexed(documents)
        other_views = (
            rows.shuffle(2),
            rows.shuffle(1)[1::2],
            rows.repeat(2),
            rows.repeat(3),
        )
        return list(map(repr, (rows.shuffle(1), rows, *other_views)))

    assert get_view_reprs() == get_view_reprs()
    assert len(set(get_view_reprs())) == 6
    assert "seed 1" in get_view_reprs()[0]
    assert pack_indexed(documents).fingerprint in get_view_reprs()[0]


@pytest.mark.parametrize("all_writes_fail", [False, True])
def test_full_disk_logs_warning_and_preserves_rows(
    documents, all_writes_fail, tmp_path, caplog
):
    def write_or_fail(file, name, value, write=index_cache.write_index_file):
        if all_writes_fail or str(file.name).endswith(".partial"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, name, value)

    expected = to_comparable(pack_indexed(documents, num_epochs=3))
    rows = pack_indexed(documents, num_epochs=3, cache_dir=tmp_path / "index")
    rows[0]
    with mock.patch.object(index_cache, "write_index_file", write_or_fail):
        assert to_comparable(rows) == expected
    assert "cannot be written" in caplog.text
    assert not list(tmp_path.glob("index/*.partial"))


def test_removes_only_stale_partial_index_files(documents, tmp_path):
    stale_file, recent_file = (tmp_path / f"a.{digit * 32}.partial" for digit in "01")
    unrelated_file = tmp_path / "download.partial"
    for path in stale_file, recent_file, unrelated_file:
        path.touch()
    for path in stale_file, unrelated_file:
        os.utime(path, (0, 0))
    pack_indexed(documents, cache_dir=tmp_path)
    assert set(tmp_path.glob("*.partial")) == {recent_file, unrelated_file}


@needs_grain_19
def test_dataset_of_slice_indices_is_read_lazily():
    indices = RecordingSource(range(199, -1, -1))
    rows = concat_split(
        make_map_dataset(DOCUMENTS).slice(make_map_dataset(indices).repeat()), 1
    )
    assert next(iter(rows))["x"][0] == DOCUMENTS[-1]["x"][0]
    assert len(indices.reads) < 100


@pytest.mark.parametrize(
    "operation",
    [
        lambda ds: ds.shuffle(1)[::3].repeat(2),
        pytest.param(lambda ds: ds.slice([5, 0, 33]).repeat(3), marks=needs_grain_19),
    ],
)
def test_sequential_slice_elements_match_grain(operation):
    parent = operation(make_map_dataset(DOCUMENTS[:199])).to_iter_dataset()
    parent.set_slice(slice(1, None, 2), sequential_slice=True)
    expected = np.concatenate([element["x"] for element in parent]).tolist()
    assert get_tokens(concat_split(parent, 8)) == expected


def test_sequential_slice_of_rows_is_contiguous(documents):
    expected, worker_rows = to_comparable(pack_indexed(documents)), []
    for worker_index in range(3):
        rows = pack_indexed(documents)
        rows.set_slice(slice(worker_index, None, 3), sequential_slice=True)
        worker_rows += to_comparable(rows)
    assert worker_rows == expected


def test_detects_changed_grain_mixing_order(caplog):
    def select_in_reverse_order(index, weights):
        if len(weights) == 2:
            return original_select(index, weights)
        parent_index, element_index = original_select(index, weights[::-1])
        return len(weights) - 1 - parent_index, element_index

    module = import_grain_module("python.dataset.transformations.mix")
    original_select = module._dataset_and_key_of_next_element
    parents = [make_map_dataset(DOCUMENTS[k::3]) for k in range(3)]
    with mock.patch.object(
        module, "_dataset_and_key_of_next_element", select_in_reverse_order
    ):
        mixed = grain.MapDataset.mix(parents, [1, 2, 3])
        expected = np.concatenate([element["x"] for element in mixed]).tolist()
        assert get_tokens(concat_split(mixed, 8)) == expected
    assert "an order that grain_packing does not know" in caplog.text


@pytest.mark.parametrize("weights", [[1, 1e-8, 0.3], [1 + n % 7 for n in range(300)]])
def test_parsed_extreme_mixtures_match_grain(weights):
    parents = [
        make_map_dataset(range(k * 10**12, (k + 1) * 10**12))
        for k in range(len(weights))
    ]
    mixed = grain.MapDataset.mix(parents, weights)
    node = parser.parse_pipeline(mixed)
    assert node.capabilities.source_count == len(weights)
    for indices in np.arange(3000) + 10**11, np.arange(300) * 10**9 + 7:
        read_element = node.read_elements(indices)
        assert list(map(read_element, range(len(indices)))) == [
            mixed[int(i)] for i in indices
        ]


@pytest.fixture
def parquet_path(tmp_path):
    table = pa.table({"x": np.arange(600_000)})
    options = {"row_group_size": 10_000, "use_dictionary": False}
    parquet.write_table(table, tmp_path / "a.parquet", **options)
    return tmp_path / "a.parquet"


def test_close_stops_parquet_reader_thread(parquet_path):
    initial_threads = set(threading.enumerate())
    rows = iter(concat_split(gp.ParquetIterDataset(parquet_path, "x"), 8))
    next(rows)
    (thread,) = [
        thread
        for thread in set(threading.enumerate()) - initial_threads
        if "parquet" in thread.name
    ]
    rows.close()
    thread.join(30)
    assert not thread.is_alive()


def test_released_seeded_parquet_order_is_stable(parquet_path):
    rows = concat_split(gp.ParquetIterDataset(parquet_path, "x", seed=1), 6)
    assert next(iter(rows))["x"].tolist() == [
        523224,
        164437,
        288520,
        545139,
        26531,
        431622,
    ]


@pytest.mark.parametrize("error_index", [63, 64, 65, 128])
def test_state_keeps_skip_checkpoint_that_coincides_with_parent_checkpoint(error_index):
    elements = [{"x": [n + 1]} for n in range(200)]
    failing_parent = ScriptedIterDataset(
        [*elements[:error_index], OSError("corrupt"), *elements[error_index:]]
    )
    # After the restore, the read at `error_index` succeeds.
    recovered_parent = ScriptedIterDataset(
        [*elements[:error_index], {"x": [-1]}, *elements[error_index:]]
    )
    rows, emitted_count = iter(concat_split(failing_parent, 1)), 0
    while emitted_count < 199:
        try:
            next(rows)
        except OSError:
            continue
        emitted_count += 1
        if emitted_count > error_index:
            resumed = restore_iterator(
                concat_split(recovered_parent, 1), rows.get_state()
            )
            assert get_column([next(resumed)]) == [[emitted_count + 1]]
