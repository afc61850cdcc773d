"""ArrowDataSource and ParquetIterDataset."""

import itertools
import pickle
from unittest import mock

import datasets
import grain
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import grain_packing as gp
from grain_packing import ArrowDataSource, ParquetIterDataset
from tests.helpers import (
    assert_resumes_exactly,
    concat_split,
    get_column,
    get_tokens,
    make_map_dataset,
    needs_grain_19,
    restore_iterator,
    to_comparable,
)

LISTS = [list(range(n, n + n % 5)) for n in range(60)]
PAIRS = [[[token, -token] for token in tokens] for tokens in LISTS]
COLUMNS = {
    "list": pa.array(LISTS, pa.list_(pa.uint16())),
    "large list": pa.array(LISTS, pa.large_list(pa.float32())),
    "fixed list": pa.array([[n, -n] for n in range(60)], pa.list_(pa.int8(), 2)),
    "nested": pa.array(PAIRS),
    "nested fixed": pa.array(PAIRS, pa.list_(pa.list_(pa.int32(), 2))),
    "bool list": pa.array([[token % 3 == 0 for token in tokens] for tokens in LISTS]),
    "scalar": pa.array(range(60)),
    "bool scalar": pa.array([n % 2 == 0 for n in range(60)]),
    "string": pa.array([f"é{n}" for n in range(60)]),
    "string list": pa.array(
        [[f"{n}", ""] for n in range(60)], pa.list_(pa.large_string())
    ),
    "bytes": pa.array([bytes([n]) for n in range(60)]),
}


def to_python(value):
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("chunk_size", [1, 7, 60])
@pytest.mark.parametrize("type_name", COLUMNS)
def test_row_and_columnar_reads_match_for_each_arrow_type(type_name, chunk_size):
    full_table = pa.table({"x": [[1]] * 60, "m": COLUMNS[type_name]})
    table = pa.Table.from_batches(full_table.slice(3).to_batches(chunk_size))
    data = ArrowDataSource(table, ["x", "m"])
    assert [to_python(element["m"]) for element in data] == table["m"].to_pylist()

    def pack_rows(parent):
        return to_comparable(
            concat_split(parent, {"x": 3, "m": 12}, meta_features=["m"])
        )

    shuffled = make_map_dataset(data).shuffle(0)
    expected = pack_rows(shuffled.map(dict))
    with mock.patch.object(
        ArrowDataSource,
        "__getitem__",
        autospec=True,
        side_effect=ArrowDataSource.__getitem__,
    ) as getitem_mock:
        assert pack_rows(shuffled) == expected
    assert getitem_mock.call_count < 12


def test_non_array_columns_yield_python_values():
    messages = [[{"role": "user", "content": "Hi"}]]
    table = pa.table(
        {
            "chat": messages,
            "ragged": [[[1], [2, 3]]],
            "kind": pa.array(["a"]).dictionary_encode(),
        }
    )
    element = ArrowDataSource(table, table.column_names)[0]
    assert (element["chat"], element["kind"]) == (messages[0], "a")
    assert list(map(to_python, element["ragged"])) == [[1], [2, 3]]


def test_supports_more_than_2_pow_31_values(tmp_path):
    values = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=2**31 + 9)
    values[-3:] = 1, 2, 3
    offsets = [0, 1, 2**31 + 6, 2**31 + 7, 2**31 + 9]
    table = pa.table({"x": pa.LargeListArray.from_arrays(offsets, pa.array(values))})
    data = make_map_dataset(ArrowDataSource(table, "x"))
    assert gp.measure_lengths(data, "x").tolist() == [1, 2**31 + 5, 1, 2]
    assert get_column(concat_split(data[2:], 3)) == [[1, 2, 3]]


@pytest.mark.parametrize(
    "values",
    [[[1], [2], None], [[1], [2], [3, None]], [[[1]], [[2]], [[None]]], [1, 2, None]],
)
def test_null_error_reports_row_index(values, tmp_path):
    table = pa.table({"x": values[:2] * 20 + values})
    data = ArrowDataSource(table, "x")
    assert np.ravel(data[41]["x"]).tolist() == [2]
    with pytest.raises(ValueError, match=r"'x' .* null in row 42"):
        list(concat_split(make_map_dataset(data), 2))
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=10)
    with pytest.raises(ValueError, match=r"null in row 42 of .*a\.parquet"):
        list(concat_split(ParquetIterDataset(tmp_path / "a.parquet", "x", seed=0), 2))


def make_hf_dataset():
    return datasets.Dataset.from_dict({"x": LISTS, "text": ["a"] * 60})


@pytest.mark.parametrize(
    "transform",
    [
        lambda d: d,
        lambda d: d.select(range(5, 40)),
        lambda d: d.shuffle(seed=0).filter(lambda row: len(row["x"]) != 2),
        lambda d: datasets.concatenate_datasets([d.select([9, 3]), d]),
    ],
)
def test_reads_hf_dataset(transform):
    dataset = transform(make_hf_dataset())
    data = pickle.loads(pickle.dumps(ArrowDataSource(dataset, ["x"])))
    assert get_column(data) == dataset[:]["x"]
    rows = list(concat_split(make_map_dataset(data), 4))
    assert get_tokens(rows) == list(itertools.chain(*dataset[:]["x"]))


def test_arrow_files_are_memory_mapped_and_pickled_as_paths(tmp_path):
    table = pa.table({"x": LISTS * 300})
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    feather.write_feather(table, tmp_path / "a.arrow", compression="uncompressed")
    paths = [*(tmp_path / "saved").glob("*.arrow"), tmp_path / "a.arrow"]
    allocated_bytes = pa.total_allocated_bytes()
    pickled = pickle.dumps(ArrowDataSource(paths, "x"))
    data = pickle.loads(pickled)
    assert get_column(data) == LISTS * 600
    assert len(pickled) < 1000
    assert pa.total_allocated_bytes() <= allocated_bytes
    assert repr(data) == repr(ArrowDataSource(paths, "x"))


@pytest.mark.parametrize(
    ("cls", "name", "columns", "pattern"),
    [
        (ArrowDataSource, "cut.arrow", "x", r"cut\.arrow' is truncated"),
        (ArrowDataSource, "cut.stream", "x", r"cut\.stream' is truncated"),
        (ArrowDataSource, "a.parquet", "x", r"a\.parquet' .*not Arrow"),
        (ArrowDataSource, "zipped.arrow", "x", r"zipped\.arrow' is compressed"),
        (ArrowDataSource, "a.arrow", "y", r"'y'.*a\.arrow.*\['x'\]"),
        (ArrowDataSource, "none", "x", "none"),
        (ParquetIterDataset, "cut.parquet", "x", r"cut\.parquet' is truncated"),
        (ParquetIterDataset, "a.arrow", "x", r"a\.arrow' .*not Parquet"),
        (ParquetIterDataset, "a.parquet", ["y"], r"'y'.*a\.parquet.*\['x'\]"),
        (ParquetIterDataset, "none", "x", "none"),
    ],
)
def test_rejects_invalid_file(cls, name, columns, pattern, tmp_path):
    table = pa.table({"x": LISTS * 9})
    feather.write_feather(table, tmp_path / "a.arrow", compression="uncompressed")
    feather.write_feather(table, tmp_path / "zipped.arrow")
    parquet.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.stream", table.schema) as writer:
        writer.write(table)
    for suffix in ("arrow", "stream", "parquet"):
        (tmp_path / f"cut.{suffix}").write_bytes(
            (tmp_path / f"a.{suffix}").read_bytes()[:-8]
        )
    with pytest.raises((FileNotFoundError, ValueError), match=pattern):
        cls(tmp_path / name, columns)


@needs_grain_19
def test_hf_stream_is_rejected_but_works_via_hf_iter_dataset():
    hf_stream = make_hf_dataset().remove_columns("text").to_iterable_dataset()
    with pytest.raises(ValueError, match=r"grain\.experimental\.HFIterDataset"):
        concat_split(hf_stream, 4)
    with pytest.raises(ValueError, match="streaming=True"):
        ArrowDataSource(hf_stream, "x")
    rows = concat_split(grain.experimental.HFIterDataset(hf_stream), 4)
    assert get_tokens(list(rows)) == list(itertools.chain(*LISTS))


@pytest.fixture
def parquet_paths(tmp_path, monkeypatch):
    """Three Parquet files, one empty, whose rows hold the indices 0 to 199."""
    monkeypatch.setattr("grain_packing._src.sources.parquet._MIN_WINDOW_BYTES", 1)
    paths = [tmp_path / f"{n}.parquet" for n in range(3)]
    for path, rows in zip(paths, [range(130), range(0), range(130, 200)]):
        ids = pa.array([[n] for n in rows], pa.list_(pa.int32()))
        table = pa.table({"x": ids, "text": pa.array(map(str, rows), pa.string())})
        parquet.write_table(table, path, row_group_size=10)
    return paths


def get_row_indices(elements):
    return [element["x"].item() for element in elements]


def test_parquet_yields_rows_in_order_with_text_as_str(parquet_paths):
    elements = list(
        ParquetIterDataset([p.as_uri() for p in parquet_paths], ["text", "x"])
    )
    assert get_row_indices(elements) == list(range(200))
    assert (type(elements[7]["text"]), elements[7]["text"]) == (str, "7")


def test_decodes_only_requested_columns_and_next_row_groups(parquet_paths):
    read_row_group = parquet.ParquetFile.read_row_group
    with mock.patch.object(
        parquet.ParquetFile, "read_row_group", autospec=True, side_effect=read_row_group
    ) as read_mock:
        next(iter(ParquetIterDataset(parquet_paths, "x")))
        assert {tuple(call.args[2]) for call in read_mock.call_args_list} == {("x",)}
        assert read_mock.call_count <= 2


def test_each_epoch_shuffles_row_groups_and_interleaves_rows(parquet_paths):
    row_indices = get_row_indices(
        ParquetIterDataset(parquet_paths, "x", seed=1, num_epochs=2)
    )
    assert sorted(row_indices[:200]) == sorted(row_indices[200:]) == list(range(200))
    first_groups = [{n // 10 for n in row_indices[start:][:15]} for start in (0, 200)]
    assert min(map(len, first_groups)) >= 3
    assert first_groups[0] != first_groups[1]
    infinite_dataset = ParquetIterDataset(parquet_paths, "x", seed=1, num_epochs=None)
    assert get_row_indices(itertools.islice(infinite_dataset, 400)) == row_indices
    # Checkpoints store row indices, so this order must never change.
    assert row_indices[::57] == [160, 141, 174, 10, 50, 70, 161, 90]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("host_count", "worker_count"), [(3, 1), (7, 2), (60, 4)])
def test_shards_cover_each_row_once_per_epoch(
    parquet_paths, seed, host_count, worker_count
):
    shards = []
    for host, worker in itertools.product(range(host_count), range(worker_count)):
        options = grain.sharding.ShardOptions(host, host_count)
        shard = ParquetIterDataset(
            parquet_paths, "x", seed=seed, num_epochs=2, shard_options=options
        )
        shard.set_slice(slice(worker, None, worker_count))
        shards.append(np.reshape(get_row_indices(shard), (2, -1)))
    assert np.sort(np.hstack(shards)).tolist() == [list(range(200))] * 2
    assert np.ptp([shard.shape[1] for shard in shards]) <= 1


def test_shard_options_drop_remainder(parquet_paths):
    options = grain.sharding.ShardOptions(2, 3, drop_remainder=True)
    assert (
        len(list(ParquetIterDataset(parquet_paths, "x", shard_options=options))) == 66
    )


def test_workers_shard_one_file_and_resume(parquet_paths):
    rows = concat_split(ParquetIterDataset(parquet_paths[0], "x", seed=0), 4)
    dataset = rows.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    iterator = iter(dataset)
    first_rows = list(itertools.islice(iterator, 9))
    remaining_rows = list(restore_iterator(dataset, iterator.get_state()))
    assert sorted(get_tokens(first_rows + remaining_rows)) == list(range(130))


def test_parquet_resumes_exactly(parquet_paths):
    dataset = ParquetIterDataset(parquet_paths, "x", seed=0, num_epochs=2)
    assert_resumes_exactly(dataset, step=37)
    assert_resumes_exactly(concat_split(dataset, 7), step=5)
    assert to_comparable(concat_split(dataset, 7)) == to_comparable(
        concat_split(dataset.map(dict), 7)
    )
