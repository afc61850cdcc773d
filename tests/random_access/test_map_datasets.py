"""Random access to the rows of ConcatThenSplitMapDataset and BinPackMapDataset."""

import bisect
import itertools
import pickle
from concurrent import futures
from unittest import mock

import grain
import numpy as np
import pytest
from hypothesis import given

import grain_packing as gp
from grain_packing._src.planning import concat_split as planner
from tests import reference
from tests.helpers import (
    RecordingSource,
    concat_split,
    get_column,
    get_tokens,
    make_documents,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    to_comparable,
    to_elements,
)

DOCUMENTS = make_random_documents(200, 12)
LENGTHS = np.array([len(element["x"]) for element in DOCUMENTS])
ALL_TOKENS = list(range(1, LENGTHS.sum() + 1))
PACKER_CLASSES = [gp.ConcatThenSplitMapDataset, gp.BinPackMapDataset]
parametrize_packer_classes = pytest.mark.parametrize("cls", PACKER_CLASSES)


def pack_indexed(cls, parent=DOCUMENTS, lengths=LENGTHS, length=16, **options):
    if not isinstance(parent, grain.MapDataset):
        parent = make_map_dataset(parent)
    return cls(parent, lengths=lengths, length_struct={"x": length}, **options)


def read_all_rows(dataset):
    return [dataset[i] for i in range(len(dataset))]


def pack_with_measured_lengths(cls, elements, options):
    lengths = gp.measure_lengths(
        make_map_dataset(elements), options["length_struct"], num_threads=0
    )
    return cls(make_map_dataset(elements), lengths=lengths, **options)


@given(reference.concat_split_cases())
def test_concat_split_rows_match_streaming(case):
    elements, options = case
    with mock.patch.object(planner, "_MAX_WAITING_ELEMENTS", 3):
        rows = pack_with_measured_lengths(
            gp.ConcatThenSplitMapDataset, elements, options
        )
        expected = to_comparable(
            gp.ConcatThenSplitIterDataset(make_iter_dataset(elements), **options)
        )
    assert to_comparable(read_all_rows(rows[::-1])) == expected[::-1]


@given(reference.bin_pack_cases())
def test_bin_packed_rows_contain_every_example_once(case):
    elements, options = case
    rows = pack_with_measured_lengths(gp.BinPackMapDataset, elements, options)
    reference.assert_bin_packed(read_all_rows(rows), elements, options)


def count_best_fit_decreasing_bins(lengths, capacity):
    free_capacities = []
    for size in sorted(lengths, reverse=True):
        bin_index = bisect.bisect_left(free_capacities, size)
        bisect.insort(
            free_capacities,
            (
                free_capacities.pop(bin_index)
                if bin_index < len(free_capacities)
                else capacity
            )
            - size,
        )
    return len(free_capacities)


@pytest.mark.parametrize(("median", "sigma"), [(35, 0.36), (20, 1.06), (60, 0.2)])
@pytest.mark.parametrize("element_count", [300, 30_000])
def test_bin_packing_keeps_all_tokens_and_is_at_least_as_dense_as_best_fit(
    median, sigma, element_count
):
    lengths = np.random.default_rng(1).lognormal(np.log(median), sigma, element_count)
    lengths = lengths.clip(1, 128).astype(np.uint8)
    elements = make_documents(lengths.tolist())
    rows = read_all_rows(pack_indexed(gp.BinPackMapDataset, elements, lengths, 128))
    assert len(rows) <= count_best_fit_decreasing_bins(lengths.tolist(), 128)
    assert sorted(get_tokens(rows)) == list(range(1, lengths.sum(dtype=int) + 1))


def test_bin_packing_shuffles_examples_by_seed():
    elements, lengths = to_elements(*([i] for i in range(1000))), np.ones(1000, int)
    rows, same_seed_rows, other_seed_rows = (
        get_column(
            read_all_rows(
                pack_indexed(gp.BinPackMapDataset, elements, lengths, 2, seed=seed)
            )
        )
        for seed in (0, 0, 1)
    )
    assert rows == same_seed_rows
    assert len(set(map(frozenset, rows)) & set(map(frozenset, other_seed_rows))) < 10
    assert np.median([abs(a - b) for a, b in rows]) > 200


@parametrize_packer_classes
def test_reads_only_elements_of_requested_row(cls):
    data = RecordingSource(DOCUMENTS)
    rows = pack_indexed(cls, data)
    assert data.reads == []
    rows[5]
    # Element 0 is read once, to infer the feature specs.
    assert data.reads[0] == 0
    for index in (17, 3, 0):
        data.reads.clear()
        tokens = get_tokens([rows[index]])
        assert sorted(data.reads) == sorted(set(LENGTHS.cumsum().searchsorted(tokens)))


@parametrize_packer_classes
def test_indices_wrap_without_reshuffling_parent(cls):
    parent = make_map_dataset(DOCUMENTS).shuffle(3)
    rows = pack_indexed(cls, parent, gp.measure_lengths(parent, "x"))
    first_epoch = to_comparable(read_all_rows(rows))
    assert to_comparable(rows.repeat(3)) == first_epoch * 3
    assert to_comparable([rows[len(rows) + 2], rows[-1], rows[np.int64(1)]]) == [
        first_epoch[2],
        first_epoch[-1],
        first_epoch[1],
    ]
    epochs = get_column(rows.shuffle(0).repeat(2))
    assert epochs[: len(rows)] != epochs[len(rows) :]
    assert sorted(epochs) == sorted(get_column(rows) * 2)


@parametrize_packer_classes
def test_supports_slicing_batching_mixing_pickling_and_threads(cls):
    rows = pack_indexed(cls)
    expected = get_column(read_all_rows(rows))
    assert get_column(rows[3:20:4]) == expected[3:20:4]
    assert rows.batch(4)[1]["x"].tolist() == expected[4:8]
    assert get_column(grain.MapDataset.mix([rows, rows]))[::2] == expected
    assert get_column(pickle.loads(pickle.dumps(rows))) == expected
    with futures.ThreadPoolExecutor(8) as pool:
        assert (
            get_column(pool.map(pack_indexed(cls).__getitem__, range(len(rows))))
            == expected
        )
    assert str(rows) == f"{cls.__name__}(length_struct={{'x': 16}})"


@pytest.mark.parametrize(
    ("cls", "sequential"),
    [(gp.ConcatThenSplitMapDataset, True), (gp.BinPackMapDataset, False)],
)
def test_workers_emit_each_row_once(cls, sequential):
    rows = pack_indexed(cls)
    worker_rows = (
        rows.shuffle(0)
        .to_iter_dataset()
        .mp_prefetch(
            grain.MultiprocessingOptions(num_workers=2), sequential_slice=sequential
        )
    )
    assert sorted(get_column(worker_rows)) == sorted(get_column(rows))


@parametrize_packer_classes
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.uint64, ">i4"])
def test_accepts_memory_mapped_lengths_of_any_integer_dtype(cls, dtype, tmp_path):
    np.save(tmp_path / "lengths.npy", LENGTHS.astype(dtype))
    lengths = np.load(tmp_path / "lengths.npy", mmap_mode="r")
    expected = get_column(read_all_rows(pack_indexed(cls, length=300)))
    assert (
        get_column(read_all_rows(pack_indexed(cls, DOCUMENTS, lengths, 300)))
        == expected
    )


def test_offsets_are_64_bit():
    size = 2**31 - 1
    elements = to_elements(*(np.broadcast_to(np.int8(i), size) for i in (1, 2, 3)))
    rows = pack_indexed(gp.ConcatThenSplitMapDataset, elements, np.int32([size] * 3), 4)
    assert len(rows) == -(-3 * size // 4)
    assert get_column([rows[2 * size // 4], rows[-1]]) == [[2, 2, 3, 3], [3, 0, 0, 0]]


@parametrize_packer_classes
@pytest.mark.parametrize("index", [0, 7, 199])
@pytest.mark.parametrize("length", [0, 13])
def test_stale_lengths_error_names_element(cls, index, length):
    lengths = LENGTHS.copy()
    lengths[index] = length
    with pytest.raises(ValueError, match=f"element {index} has .* specifies {length}"):
        read_all_rows(pack_indexed(cls, DOCUMENTS, lengths))


@parametrize_packer_classes
def test_empty_or_filtered_element_error_names_element(cls):
    with pytest.raises(ValueError, match="element 7 has 0 values"):
        read_all_rows(pack_indexed(cls, [*DOCUMENTS[:7], {"x": []}, *DOCUMENTS[8:]]))
    with pytest.raises(ValueError, match="Element 7 is None"):
        read_all_rows(
            pack_indexed(
                cls,
                make_map_dataset(DOCUMENTS).filter(
                    lambda element: element is not DOCUMENTS[7]
                ),
            )
        )


@parametrize_packer_classes
@pytest.mark.parametrize(
    ("options", "error_pattern"),
    [
        ({"lengths": LENGTHS[:-1]}, "199 entries.* 200 elements"),
        ({"lengths": LENGTHS * 1.0}, "1-D integer array"),
        ({"lengths": LENGTHS[None]}, "1-D integer array"),
        ({"lengths": np.append(LENGTHS[:-1], -1)}, "element 199 the length -1"),
        ({"lengths": {}}, r"lacks \['x'\]"),
        ({"lengths": {"y": LENGTHS}}, "names 'y'"),
        ({"parent": make_map_dataset(DOCUMENTS).repeat()}, "parent is infinite"),
        ({"pad_rows_to_multiple_of": 0}, "pad_rows_to_multiple_of is 0"),
    ],
)
def test_rejects_invalid_arguments(cls, options, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        pack_indexed(cls, **options)


def test_rejects_overlong_example_at_construction():
    with pytest.raises(ValueError, match=r"element 1 has 5 values.*overlong"):
        pack_indexed(gp.BinPackMapDataset, make_documents([2, 5]), [2, 5], 4)


@parametrize_packer_classes
def test_empty_input_has_no_rows(cls):
    for elements, lengths in ([], []), (to_elements([]), [0]):
        rows = pack_indexed(cls, elements, lengths, pad_rows_to_multiple_of=4)
        assert len(rows) == 0
        with pytest.raises(IndexError, match="no rows"):
            rows[0]


@parametrize_packer_classes
def test_padding_rows_equalize_batch_counts_across_hosts(cls):
    rows = pack_indexed(cls, pad_rows_to_multiple_of=24, padding_struct={"x": -1})
    last_row = rows[-1]
    assert len(rows) == 96 > len(pack_indexed(cls)) > 72
    assert last_row["x"].dtype == np.int32
    assert [set(array) for array in last_row.values()] == [{-1}, {0}, {0}]
    batches_by_host = [
        list(rows[host_index::3].batch(8, drop_remainder=True))
        for host_index in range(3)
    ]
    assert [len(batches) for batches in batches_by_host] == [4, 4, 4]
    assert sorted(get_tokens(list(itertools.chain(*batches_by_host)))) == ALL_TOKENS


@pytest.mark.parametrize("read_order", list(itertools.permutations(range(4))))
def test_mixed_dtypes_match_streaming_in_any_read_order(read_order):
    elements = to_elements(np.int16([1, 300]), np.uint8([3, 4]), [5, 6], [7, 70_000])
    expected = to_comparable(concat_split(elements[:3], 2))
    rows = pack_indexed(gp.ConcatThenSplitMapDataset, elements, [2] * 4, 2)
    for index in read_order:
        if index == 3:
            with pytest.raises(ValueError, match=r"element 3 is int64.* int16"):
                rows[index]
        else:
            assert to_comparable([rows[index]]) == [expected[index]]


@pytest.mark.parametrize("options", [{}, {"num_threads": 0}, {"num_workers": 2}])
def test_measure_lengths_returns_lengths_per_feature(options):
    elements = [element | {"id": 3, "name": "abc"} for element in DOCUMENTS]
    lengths = gp.measure_lengths(
        make_map_dataset(elements), ["x", "id", "name"], **options
    )
    assert {
        name: feature_lengths.tolist() for name, feature_lengths in lengths.items()
    } == {
        "x": LENGTHS.tolist(),
        "id": [1] * 200,
        "name": [1] * 200,
    }


def test_measure_lengths_reads_once_and_shows_progress_only_on_tty(capsys):
    data = RecordingSource(DOCUMENTS)
    gp.measure_lengths(make_map_dataset(data), "x")
    assert sorted(data.reads) == list(range(200))
    assert capsys.readouterr().err == ""
    with mock.patch("sys.stderr.isatty", return_value=True):
        gp.measure_lengths(make_map_dataset(data), "x")
    assert "200/200" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("invalid_element", "error_pattern"),
    [
        (None, "Element 1 is None"),
        ({}, "'x' of element 1 is missing"),
        ({"x": None}, "None"),
    ],
)
def test_measure_lengths_error_names_invalid_element(invalid_element, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        gp.measure_lengths(make_map_dataset([DOCUMENTS[0], invalid_element]), "x")
