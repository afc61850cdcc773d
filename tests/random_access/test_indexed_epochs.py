"""Indexed packers: inferred lengths, epochs, the index cache, and batching."""

import gc
import itertools
import pickle
import tracemalloc
from concurrent import futures
from unittest import mock

import datasets
import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_packing as gp
from grain_packing._src.core import fill, ragged
from grain_packing._src.random_access import index_cache
from grain_packing._src.random_access import lengths as lengths_module
from grain_packing._src.random_access.epoch import BinPackMethod, ConcatSplitMethod
from tests import megatron_files, reference
from tests.helpers import (
    NO_THREADS,
    RecordingSource,
    bin_pack,
    get_column,
    get_tokens,
    make_documents,
    make_map_dataset,
    to_comparable,
    to_elements,
)
from tests.planning.test_released_plans import sample_log_normal_lengths
from tests.random_access.test_map_datasets import (
    ALL_TOKENS,
    DOCUMENTS,
    LENGTHS,
    PACKER_CLASSES,
    pack_with_measured_lengths,
    parametrize_packer_classes,
    read_all_rows,
)

TOKEN_SOURCE = gp.TokenDataSource(
    ALL_TOKENS, offsets=[0, *LENGTHS.cumsum()], feature="x"
)


def pack_indexed(cls, data=TOKEN_SOURCE, length=16, **options):
    parent = data if isinstance(data, grain.MapDataset) else make_map_dataset(data)
    return cls(parent, length_struct={"x": length}, **options)


def plan_element_indices(cls, lengths, length, **options):
    """Returns the set of element indices in each row."""
    rows = pack_indexed(cls, range(len(lengths)), length, lengths=lengths, **options)
    return [
        frozenset(piece.element for piece in rows.pieces(i)) for i in range(len(rows))
    ]


@parametrize_packer_classes
@pytest.mark.parametrize("source_format", ["flat", "arrow", "hugging face"])
def test_infers_lengths_without_reading_tokens(cls, source_format):
    table = datasets.Dataset.from_dict(
        {"x": [element["x"] for element in DOCUMENTS]}
    ).shuffle(seed=0)
    data = {"flat": TOKEN_SOURCE, "arrow": gp.ArrowDataSource(table, "x")}.get(
        source_format, table
    )
    slices = [make_map_dataset(data).shuffle(0)[:50], make_map_dataset(data)[::3]]
    parent = grain.MapDataset.concatenate(slices).map(gp.Truncate("x", max_length=9))
    parent = parent.map(gp.NextTokenTargets("x", eos_id=0))
    options = {
        "length_struct": {"inputs": 16},
        "aligned_features": {"targets": "inputs"},
    }
    with (
        mock.patch.object(type(data), "__getitem__", side_effect=AssertionError),
        mock.patch.object(ragged, "gather_spans", side_effect=AssertionError),
    ):
        rows = cls(parent, **options)
        lengths = gp.measure_lengths(parent, "inputs")
    assert lengths.tolist() == [len(element["inputs"]) for element in parent]
    assert to_comparable(rows) == to_comparable(
        cls(parent.map(dict), lengths=lengths, **options)
    )


@parametrize_packer_classes
@pytest.mark.parametrize(
    "parent", [make_map_dataset(DOCUMENTS), make_map_dataset(TOKEN_SOURCE).map(dict)]
)
def test_parents_without_known_lengths_require_lengths_argument(cls, parent):
    with pytest.raises(ValueError, match=r"lengths=grain_packing\.measure_lengths"):
        pack_indexed(cls, parent)


def test_row_converts_only_its_slice_of_long_list():
    converted_lengths = []

    def record_conversion(value):
        converted_lengths.append(len(value))
        return np.array(value)

    elements = to_elements(list(range(100_000)))
    add_targets = gp.NextTokenTargets("x", eos_id=0)
    for parent, length_struct in (
        (make_map_dataset(RecordingSource(elements)), {"x": 1000}),
        (
            make_map_dataset(elements).map(add_targets),
            {"inputs": 1000, "targets": 1000},
        ),
    ):
        converted_lengths.clear()
        rows = gp.ConcatThenSplitMapDataset(
            parent, lengths=[100_000], length_struct=length_struct
        )
        with mock.patch(
            "grain_packing._src.core.feature_spec._convert_list", record_conversion
        ):
            assert (
                get_tokens(read_all_rows(rows), next(iter(length_struct)))
                == elements[0]["x"]
            )
        assert 0 < sum(converted_lengths) <= 200_000


def test_row_copies_only_its_slice_of_long_document():
    parent = make_map_dataset(gp.TokenDataSource(np.ones(2**23, np.uint32)))
    rows = gp.ConcatThenSplitMapDataset(
        parent.map(gp.NextTokenTargets("tokens", eos_id=0)),
        length_struct={"inputs": 64, "targets": 64},
        dtype_struct={"inputs": np.int32},
    )
    rows[0]
    tracemalloc.start()
    try:
        assert rows[-1]["targets"].tolist() == [1] * 63 + [0]
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@parametrize_packer_classes
@pytest.mark.parametrize("options", [{}, {"max_sequences_per_bin": 2}])
def test_each_epoch_packs_every_token_once_into_different_rows(cls, options):
    options = options | {"seed": 5, "pad_rows_to_multiple_of": 7}
    previous_rows = []
    epoch_row_sets = []
    for epoch_count in (1, 2, 3):
        rows = read_all_rows(pack_indexed(cls, num_epochs=epoch_count, **options))
        assert to_comparable(rows[: len(previous_rows)]) == to_comparable(previous_rows)
        epoch_rows, previous_rows = rows[len(previous_rows) :], rows
        assert sorted(get_tokens(epoch_rows)) == ALL_TOKENS
        assert len(epoch_rows) % 7 == 0
        epoch_row_sets.append({tuple(row) for row in get_column(epoch_rows)})
    assert len(epoch_row_sets[0] & epoch_row_sets[1]) < 5
    reseeded_rows = pack_indexed(cls, num_epochs=1, **options | {"seed": 6})
    assert (
        len(epoch_row_sets[0] & {tuple(row) for row in get_column(reseeded_rows)}) < 5
    )


def test_rows_are_shuffled_within_epoch():
    rows = pack_indexed(
        gp.ConcatThenSplitMapDataset,
        make_documents([1600]),
        lengths=[1600],
        num_epochs=1,
    )
    assert (
        abs(np.corrcoef([row[0] for row in get_column(rows)], range(100))[0, 1]) < 0.3
    )


@settings(max_examples=60)
@given(reference.bin_pack_cases())
def test_bin_packed_epoch_contains_every_example_once(case):
    elements, options = case
    rows = pack_with_measured_lengths(
        gp.BinPackMapDataset, elements, options | {"num_epochs": 1}
    )
    reference.assert_bin_packed(read_all_rows(rows), elements, options)


def test_bin_packed_rows_rarely_repeat_across_epochs_and_seeds():
    lengths = np.random.default_rng(0).integers(500, 16_000, 1000)
    seed_0_rows, seed_1_rows = (
        plan_element_indices(
            gp.BinPackMapDataset, lengths, 32_768, num_epochs=2, seed=seed
        )
        for seed in (0, 1)
    )
    assert len(seed_0_rows + seed_1_rows) - len({*seed_0_rows, *seed_1_rows}) <= 10


@pytest.mark.parametrize("max_sequences", [None, 8, 16])
def test_bin_packed_epoch_is_at_least_as_dense_as_streaming(max_sequences):
    lengths = np.minimum(sample_log_normal_lengths(245, 1.2, 20_000), 8192)
    options = {"max_sequences_per_bin": max_sequences}
    rows = plan_element_indices(
        gp.BinPackMapDataset, lengths, 8192, num_epochs=1, **options
    )
    elements = to_elements(*(np.ones(length, bool) for length in lengths))
    stream_summary = gp.summarize(bin_pack(elements, 8192, **options))
    assert len(rows) <= stream_summary.rows
    assert max(map(len, rows)) <= 1.3 * stream_summary.features["x"].max_segments
    assert sum(map(len, rows)) == len(frozenset().union(*rows)) == len(lengths)


@parametrize_packer_classes
def test_memory_does_not_grow_with_epoch_count(cls):
    def measure_retained_bytes(epoch_count):
        tracemalloc.start()
        try:
            rows = pack_indexed(
                cls, range(9000), 4096, lengths=[99] * 9000, num_epochs=epoch_count
            )
            for index in range(0, len(rows), 100):
                rows.pieces(index)
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert measure_retained_bytes(8) < measure_retained_bytes(2) + 60_000


def test_equal_length_epochs_are_planned_lazily():
    rows = pack_indexed(gp.ConcatThenSplitMapDataset, num_epochs=10**6)
    rows_per_epoch = -(-len(ALL_TOKENS) // 16)
    assert len(rows) == 10**6 * rows_per_epoch
    assert sorted(get_tokens(read_all_rows(rows[-rows_per_epoch:]))) == ALL_TOKENS


def disable_planning(method):
    return mock.patch.multiple(method, plan_shuffled=None, plan_unshuffled=None)


@settings(max_examples=40)
@given(st.data())
def test_every_plan_type_loads_from_cache(tmp_path_factory, data):
    cls, cases = data.draw(
        st.sampled_from(
            list(
                zip(
                    PACKER_CLASSES,
                    [reference.concat_split_cases, reference.bin_pack_cases],
                )
            )
        )
    )
    elements, options = data.draw(cases())
    options["lengths"] = gp.measure_lengths(
        make_map_dataset(elements), options["length_struct"], num_threads=0
    )
    options["num_epochs"] = data.draw(st.sampled_from([None, 2]))
    expected = to_comparable(read_all_rows(cls(make_map_dataset(elements), **options)))
    options["cache_dir"] = tmp_path_factory.mktemp("cache")
    assert (
        to_comparable(read_all_rows(cls(make_map_dataset(elements), **options)))
        == expected
    )
    with disable_planning(ConcatSplitMethod), disable_planning(BinPackMethod):
        reloaded = pickle.loads(
            pickle.dumps(cls(make_map_dataset(elements), **options))
        )
        assert to_comparable(read_all_rows(reloaded)) == expected


@parametrize_packer_classes
@pytest.mark.parametrize("num_epochs", [None, 3])
@pytest.mark.parametrize("explicit_lengths", [False, True])
def test_pickle_is_small_with_cache_dir(cls, num_epochs, explicit_lengths, tmp_path):
    np.tile(np.uint8([1, 2, 0, 3, 0]), 20_000).tofile(tmp_path / "tokens")
    data = gp.TokenDataSource(tmp_path / "tokens", dtype="u1", eos_id=0, feature="x")
    lengths = np.diff(data.offsets) if explicit_lengths else None
    rows = pack_indexed(
        cls, data, 512, lengths=lengths, num_epochs=num_epochs, cache_dir=tmp_path / "c"
    )
    first_row = rows[0]
    pickled = pickle.dumps(rows)
    assert len(pickled) < 10_000
    assert to_comparable([pickle.loads(pickled)[i] for i in (0, -1)]) == to_comparable(
        [first_row, rows[-1]]
    )


def test_restart_with_unchanged_files_skips_measuring_lengths(tmp_path):
    def build_rows(lengths):
        if lengths:
            megatron_files.write_shard(
                tmp_path / "a", [[[length] * length] for length in lengths]
            )
        data = gp.MegatronDataSource(tmp_path / "a", feature="x")
        return pack_indexed(
            PACKER_CLASSES[0], data, 4, num_epochs=1, cache_dir=tmp_path / "c"
        )

    expected = get_column(build_rows([1, 2, 3]))
    with mock.patch.object(
        lengths_module, "measure_features", side_effect=AssertionError
    ):
        assert get_column(build_rows(None)) == expected
    assert build_rows([3, 2, 1]).fingerprint != build_rows([1, 2, 3]).fingerprint


def flip_bit(data, other_file_data):
    middle = len(data) * 2 // 3
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@parametrize_packer_classes
@pytest.mark.parametrize(
    "corrupt",
    [
        flip_bit,
        lambda data, _: data[:-70],
        lambda *_: b"",
        lambda *_: b"x" * 99,
        lambda _, other_file_data: other_file_data,
    ],
)
def test_rebuilds_corrupt_or_mismatched_index_file(cls, corrupt, tmp_path, caplog):
    options = {"lengths": LENGTHS, "num_epochs": 2, "cache_dir": tmp_path}
    rows = pack_indexed(cls, DOCUMENTS, **options)
    expected, pickled = to_comparable(read_all_rows(rows)), pickle.dumps(rows)
    original_files = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    assert any(rows.fingerprint in path.name for path in original_files)
    for reopen in (
        lambda: pack_indexed(cls, DOCUMENTS, **options),
        lambda: pickle.loads(pickled),
    ):
        contents = list(original_files.values())
        for (path, data), other_file_data in zip(
            original_files.items(), contents[1:] + contents
        ):
            path.unlink()
            path.write_bytes(corrupt(data, other_file_data))
        assert to_comparable(read_all_rows(reopen())) == expected
        assert "Rebuilding it" in caplog.text
        caplog.clear()
        assert to_comparable(read_all_rows(reopen())) == expected
        assert caplog.text == ""


def test_cache_tolerates_concurrent_and_interrupted_writers(tmp_path):
    def read_rows(_=None):
        return get_column(
            read_all_rows(
                pack_indexed(PACKER_CLASSES[1], num_epochs=3, cache_dir=tmp_path)
            )
        )

    def write_partially(file, name, value):
        file.write(b"half")
        raise KeyboardInterrupt

    with (
        mock.patch.object(index_cache, "write_index_file", write_partially),
        pytest.raises(KeyboardInterrupt),
    ):
        read_rows()
    assert list(tmp_path.iterdir()) == []
    with futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(read_rows, range(6)))
    assert results == [get_column(pack_indexed(PACKER_CLASSES[1], num_epochs=3))] * 6


def test_fingerprint_changes_with_plan():
    def compute_fingerprint(cls=PACKER_CLASSES[0], lengths=LENGTHS, **options):
        return pack_indexed(cls, DOCUMENTS, lengths=lengths, **options).fingerprint

    changes = [
        {},
        {"length": 17},
        {"lengths": LENGTHS[::-1]},
        {"num_epochs": 1},
        {"num_epochs": 2},
        {"num_epochs": 2, "seed": 1},
        {"pad_rows_to_multiple_of": 8},
        {"max_sequences_per_bin": 2},
        {"split_full_length_features": False},
        {"cls": PACKER_CLASSES[1]},
        {"cls": PACKER_CLASSES[1], "seed": 1},
        {"cls": PACKER_CLASSES[1], "overlong": "split"},
        {"cls": PACKER_CLASSES[1], "pack_alignment_struct": {"x": 2}},
    ]
    assert len({compute_fingerprint(**change) for change in changes}) == len(changes)
    assert (
        compute_fingerprint(lengths=LENGTHS.astype("u1"))
        == pack_indexed(PACKER_CLASSES[0]).fingerprint
    )
    # Released fingerprints: saved checkpoints contain these values.
    released_datasets = [
        pack_indexed(cls, range(2), lengths=[1, 2], num_epochs=2)
        for cls in PACKER_CLASSES
    ]
    assert [rows.fingerprint for rows in released_datasets] == [
        "e8bdb997f71a286c8206bd09fefe004c-2-1",
        "9c8889a3470d4482068b1a200fa45341-2-1",
    ]


@parametrize_packer_classes
def test_data_loader_restores_state(cls):
    def make_loader_iterator(length):
        rows = pack_indexed(cls, length=length, num_epochs=1)
        sampler = grain.samplers.IndexSampler(80, num_epochs=1)
        return iter(grain.DataLoader(data_source=rows, sampler=sampler))

    original, resumed = make_loader_iterator(16), make_loader_iterator(16)
    next(original)
    resumed.set_state(original.get_state())
    with pytest.raises(ValueError, match="fingerprint"):
        make_loader_iterator(15).set_state(original.get_state())
    assert to_comparable(resumed) == to_comparable(original)


@parametrize_packer_classes
def test_pieces_describe_row_without_reading(cls):
    data = RecordingSource(DOCUMENTS)
    options = {"overlong": "split"} if cls is PACKER_CLASSES[1] else {}
    rows = pack_indexed(
        cls,
        data,
        9,
        lengths=LENGTHS,
        num_epochs=2,
        pad_rows_to_multiple_of=99,
        **options,
    )
    rows = rows.shuffle(0)[::5]
    pieces = list(map(rows.pieces, range(len(rows))))
    assert data.reads == []
    assert [] in pieces
    for row, row_pieces in zip(rows, pieces):
        values = [
            DOCUMENTS[piece.element]["x"][piece.start : piece.stop].tolist()
            for piece in row_pieces
        ]
        assert list(itertools.chain(*values)) == get_tokens([row])


VIEW_OPERATIONS = [
    lambda ds: ds,
    lambda ds: ds.shuffle(0).repeat(2)[3::2],
    lambda ds: ds[::-1].repeat(2, reseed_each_epoch=False).shuffle(seed=1),
]


@parametrize_packer_classes
@pytest.mark.parametrize("data", [TOKEN_SOURCE, RecordingSource(DOCUMENTS)])
@pytest.mark.parametrize("operation", VIEW_OPERATIONS)
def test_batch_uses_single_fill_and_matches_grain(cls, data, operation):
    rows = pack_indexed(
        cls, data, lengths=LENGTHS, num_epochs=2, pad_rows_to_multiple_of=9
    )
    expected = to_comparable(operation(make_map_dataset(read_all_rows(rows))).batch(5))
    with mock.patch.object(fill, "fill_rows", wraps=fill.fill_rows) as fill_mock:
        assert (
            to_comparable(operation(rows).batch(5).to_iter_dataset(NO_THREADS))
            == expected
        )
    assert 0 < fill_mock.call_count <= len(expected)


@parametrize_packer_classes
def test_default_seeds_match_grain_operations(cls):
    def draw_random_values(rows):
        rows = rows.shuffle().repeat(2)[::3].shuffle()
        return list(rows.random_map(lambda row, rng: (row["x"][0], rng.integers(99))))

    rows = pack_indexed(cls, make_map_dataset(TOKEN_SOURCE).seed(3))
    grain_rows = make_map_dataset(range(len(rows))).seed(3).map(rows.__getitem__)
    assert draw_random_values(rows) == draw_random_values(grain_rows)


@parametrize_packer_classes
def test_sequentially_accessed_rows_are_filled_together(cls):
    rows = pack_indexed(cls, num_epochs=2)
    expected = to_comparable([rows[i] for i in range(len(rows) - 1, -1, -1)])[::-1]
    with mock.patch.object(fill, "fill_rows", wraps=fill.fill_rows) as fill_mock:
        odd_rows = rows[1::2]
        assert (
            to_comparable([odd_rows[i] for i in range(len(odd_rows))]) == expected[1::2]
        )
        batches = rows.batch(2)
        assert len([batches[i] for i in range(len(batches))]) > 20
    assert fill_mock.call_count < 12
    assert to_comparable(rows.map(dict)) == expected
    assert not np.shares_memory(rows[9]["x"], rows[9]["x"])


def test_prefetch_error_is_deferred_until_its_row_is_read():
    data = gp.TokenDataSource([*[1] * 20, 999], eos_id=1, feature="x")
    rows = pack_indexed(PACKER_CLASSES[0], data, 1, dtype_struct={"x": np.int8})
    assert get_column([rows[i] for i in range(20)]) == [[1]] * 20
    with pytest.raises(ValueError, match="element 20"):
        rows[20]


def test_elastic_iterator_resumes_with_different_host_count():
    rows = pack_indexed(PACKER_CLASSES[0], num_epochs=2)

    def make_host_iterator(host_index, host_count):
        options = grain.sharding.ShardOptions(host_index, host_count)
        return grain.experimental.ElasticIterator(rows, 6, options)

    original, resumed_iterators = (
        make_host_iterator(0, 1),
        [make_host_iterator(host_index, 3) for host_index in range(3)],
    )
    next(original)
    for iterator in resumed_iterators:
        iterator.set_state(original.get_state())
    resumed_rows = [
        row for iterator in resumed_iterators for row in next(iterator)["x"].tolist()
    ]
    assert sorted(resumed_rows) == sorted(get_column(rows[6:12]))
