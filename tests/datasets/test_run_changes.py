"""Row lengths, skipped rows, loss masks and corpus IDs of global batches."""

import itertools
import logging
import pickle

import grain
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_packing as gp
from tests.datasets.test_global_batches import HUGE_CORPUS
from tests.helpers import (
    RecordingSource,
    get_column,
    get_state_after,
    make_map_dataset,
    make_random_documents,
    restore_iterator,
    to_comparable,
)

ShardOptions = grain.sharding.ShardOptions
EOS = 1


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokens = np.arange(2, 1002)
    tokens[np.random.default_rng(0).random(1000) < 0.15] = EOS
    np.save("a.npy", tokens)
    return tokens


def open_rows(length=24, **options):
    return gp.TokenRowsMapDataset("a.npy", length=length, eos_id=EOS, seed=0, **options)


def list_pairs(batches):
    pairs = []
    for batch in batches:
        is_real = batch["inputs_segment_ids"] > 0
        pairs += zip(
            batch["inputs"][is_real].tolist(), batch["targets"][is_real].tolist()
        )
    return pairs


def join_hosts(make_dataset, host_count):
    hosts = [make_dataset(ShardOptions(k, host_count)) for k in range(host_count)]
    return [
        {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        for parts in zip(*hosts, strict=True)
    ]


def split_reference(row, row_length, prefix):
    """Yields the short rows of `row`, with IDs and positions counted again."""
    for start in range(0, len(row[prefix]), row_length):
        part = {key: row[key][start : start + row_length].tolist() for key in row}
        ids, positions = [], []
        segment_ids = itertools.count(1)
        for old_id, run in itertools.groupby(part[f"{prefix}_segment_ids"]):
            size = len(list(run))
            ids += [next(segment_ids) if old_id else 0] * size
            positions += range(size) if old_id else [0] * size
        yield part | {f"{prefix}_segment_ids": ids, f"{prefix}_positions": positions}


def list_rows(batches):
    return [
        dict(zip(batch, values))
        for batch in batches
        for values in zip(*(array.tolist() for array in batch.values()))
    ]


@pytest.mark.parametrize(
    ("row_length", "batch_size", "host_count"),
    [(24, 4, 2), (12, 4, 1), (8, 6, 3), (8, 12, 2), (2, 12, 4), (1, 48, 3)],
)
def test_short_rows_match_reference_on_any_hosts(
    tokens, row_length, batch_size, host_count
):
    rows = open_rows()
    batches = join_hosts(
        lambda shard: gp.GlobalBatchIterDataset(
            rows, batch_size, shard_options=shard, row_length=row_length
        ),
        host_count,
    )
    expected = [p for row in rows for p in split_reference(row, row_length, "inputs")]
    actual = list_rows(batches)
    assert actual[: len(expected)] == expected
    assert not np.any([row["inputs_segment_ids"] for row in actual[len(expected) :]])
    assert {batch["targets"].shape for batch in batches} == {(batch_size, row_length)}


def test_splits_indexed_mapped_and_unsigned_rows():
    documents = make_map_dataset(make_random_documents(30, 20))
    rows = gp.ConcatThenSplitMapDataset(
        documents, lengths=gp.measure_lengths(documents, "x"), length_struct={"x": 12}
    )
    with_gaps = make_map_dataset(
        [{"x": [1, 2, 0, 0, 3, 4], "x_segment_ids": [1, 1, 0, 0, 2, 3]}]
    ).map(lambda row: row | {"x_positions": [0, 1, 0, 0, 0, 0]})
    for dataset in rows, rows.map(dict), with_gaps:
        dataset = dataset.map(lambda row: {k: np.uint16(v) for k, v in row.items()})
        batches = gp.GlobalBatchIterDataset(dataset, 4, row_length=3)
        expected = [part for row in dataset for part in split_reference(row, 3, "x")]
        assert list_rows(batches)[: len(expected)] == expected
        spec = grain.experimental.get_element_spec(batches)["x_positions"]
        assert (spec.shape, spec.dtype) == ((4, 3), np.uint16)


def test_every_pair_is_trained_once_across_length_changes(tokens):
    state, pairs = None, []
    for row_length, batch_size, step_count in (4, 12, 5), (12, 6, 3), (None, 5, None):
        dataset = gp.GlobalBatchIterDataset(
            open_rows(), batch_size, row_length=row_length
        )
        iterator = restore_iterator(dataset, state) if state else iter(dataset)
        pairs += list_pairs(itertools.islice(iterator, step_count))
        state = iterator.get_state()
        assert state["next_row"] == {4: 10, 12: 19, None: 42}[row_length]
    expected = [pair for pair in itertools.pairwise(tokens.tolist()) if pair[0] != EOS]
    assert sorted(pairs) == sorted(expected)


def make_packed_rows(packer=gp.ConcatThenSplitMapDataset, y_length=4, **options):
    documents = make_map_dataset([{"x": [1] * 4, "y": [2] * y_length}] * 9)
    options.setdefault("length_struct", {"x": 8, "y": 8})
    lengths = {"x": [4] * 9, "y": [y_length] * 9}
    return packer(documents, lengths=lengths, **options)


@pytest.mark.parametrize(
    ("make_rows", "pattern"),
    [
        (lambda: make_packed_rows(gp.BinPackMapDataset), "keeps its examples whole"),
        (
            lambda: gp.MixtureMapDataset(
                {
                    "a": make_packed_rows(),
                    "b": make_packed_rows(gp.BinPackMapDataset).shuffle(0).map(dict),
                },
                [(4, {"a": 1}), (2, {"b": 1})],
            ).map(dict),
            "keeps its examples whole",
        ),
        (lambda: make_packed_rows(length_struct={"x": 8, "y": 4}), "have the lengths"),
        (lambda: make_packed_rows(y_length=3), "'y_segment_ids' differ"),
        (lambda: make_packed_rows(meta_features=["y"]), "meta_features"),
        (lambda: make_packed_rows(continue_positions=True), "continue_positions"),
        (lambda: make_packed_rows(split_full_length_features=False), "split_full"),
        (
            lambda: make_packed_rows(
                bos_handling=gp.BOSHandling.REPLACE_FIRST_TOKEN_WITH_BOS,
                bos_features=["x"],
                bos_token_id=9,
            ),
            "bos_features",
        ),
        (
            lambda: make_packed_rows().map(lambda r: {"x_position": r["x_positions"]}),
            "'x_position' would not start again",
        ),
        (lambda: make_map_dataset([{"x": [1] * 6}]), "does not divide"),
        (lambda: make_map_dataset([{"x": [1] * 12}]), "multiple of 3 as batch_size"),
    ],
)
def test_rejects_rows_that_cannot_be_split(make_rows, pattern):
    with pytest.raises(ValueError, match=pattern):
        list(gp.GlobalBatchIterDataset(make_rows(), 2, row_length=4))


ROW_INDICES = st.integers(0, 39)
RANGES = st.builds(range, ROW_INDICES, ROW_INDICES, st.sampled_from([1, 1, 3, -1, -2]))


@given(st.lists(ROW_INDICES | RANGES, max_size=6), st.integers(1, 4), ROW_INDICES)
def test_batches_take_the_next_unskipped_rows_and_read_no_other(
    skip_rows, host_size, start_row
):
    skipped = {row for e in skip_rows for row in (e if isinstance(e, range) else [e])}
    source = RecordingSource([{"x": n + 1} for n in range(40)])

    def make_dataset(shard=None):
        options = {
            "shard_options": shard,
            "skip_rows": skip_rows,
            "start_row": start_row,
        }
        rows = make_map_dataset(source)
        return gp.GlobalBatchIterDataset(rows, 2 * host_size, **options)

    expected = [n + 1 for n in range(start_row, 40) if n not in skipped]
    actual = np.ravel(get_column(join_hosts(make_dataset, 2))).tolist()
    assert actual == expected + [0] * (-len(expected) % (2 * host_size))
    if expected:
        state = get_state_after(make_dataset(), 1)
        assert state["next_row"] == expected[: 2 * host_size][-1]
        remaining = get_column(restore_iterator(make_dataset(), state))
        assert np.ravel(remaining).tolist() == actual[2 * host_size :]
    assert skipped.isdisjoint(source.reads)


@pytest.mark.parametrize(
    "skip_rows",
    [
        range(2, 4),
        (3, 2, 2),
        {2, 3},
        np.uint8([2, 3]),
        jnp.array([3, 2]),
        [np.int64(2), jnp.int32(3), range(9, 9)],
        iter([range(2, 4)]),
    ],
)
def test_accepts_any_collection_of_skipped_rows(skip_rows):
    dataset = gp.GlobalBatchIterDataset(HUGE_CORPUS, 4, skip_rows=skip_rows)
    assert [next(iter(dataset))["x"].tolist() for _ in "ab"] == [[0, 1, 4, 5]] * 2


@pytest.mark.parametrize(
    "skip_rows",
    [
        [-1],
        [10**14],
        [(2, 5)],
        [slice(2, 5)],
        [1.5],
        np.ones(3, bool),
        "12",
        range(0, 10**9, 2),
    ],
)
def test_rejects_ambiguous_skipped_rows(skip_rows):
    with pytest.raises(ValueError, match="skip_rows"):
        gp.GlobalBatchIterDataset(HUGE_CORPUS, 4, skip_rows=skip_rows)


def test_skips_huge_and_open_ended_ranges():
    skip_rows = [range(2, 10**12), range(10**12 + 1, 10**30)]
    (batch,) = gp.GlobalBatchIterDataset(HUGE_CORPUS, 4, skip_rows=skip_rows)
    assert batch["x"].tolist() == [0, 1, 10**12, 0]


def test_restore_stays_checked_across_a_skip_over_a_stage_boundary():
    sources = {
        name: RecordingSource([{"x": offset + n} for n in range(200)])
        for name, offset in (("a", 0), ("b", 1000))
    }

    def make_dataset(first_weight=1, **options):
        corpora = {name: make_map_dataset(sources[name]) for name in sources}
        stages = [(40, {"a": 1}), (200, {"a": first_weight, "b": 1})]
        rows = gp.MixtureMapDataset(corpora, stages)
        return gp.GlobalBatchIterDataset(rows, 4, **options)

    before_spike = get_state_after(make_dataset(), 5)
    dataset = make_dataset(skip_rows=[range(22, 120)])
    for source in sources.values():
        source.reads.clear()
    iterator = restore_iterator(dataset, before_spike)
    assert next(iterator)["x"].tolist() == [20, 21, 80, 1040]
    after_skip = iterator.get_state()
    assert after_skip["next_row"] == 122
    assert set(sources["a"].reads).isdisjoint(range(22, 80))
    assert set(sources["b"].reads).isdisjoint(range(40))
    # The skipped range is behind the state now, and need not be passed again.
    resumed = restore_iterator(make_dataset(), after_skip)
    assert to_comparable(resumed) == to_comparable(iterator)
    with pytest.raises(ValueError, match="stage_at_row_40"):
        restore_iterator(make_dataset(2, skip_rows=[range(22, 120)]), after_skip)
    sources["a"].elements[16] = {"x": -1}
    with pytest.raises(ValueError, match="corpus 'a' was saved with row_16_digest"):
        restore_iterator(dataset, after_skip)


def test_logs_that_a_restore_overrides_start_row(caplog):
    state = get_state_after(gp.GlobalBatchIterDataset(HUGE_CORPUS, 4), 1)
    with caplog.at_level(logging.WARNING):
        restore_iterator(gp.GlobalBatchIterDataset(HUGE_CORPUS, 4), state)
        assert not caplog.text
        dataset = gp.GlobalBatchIterDataset(HUGE_CORPUS, 4, start_row=99)
        assert next(restore_iterator(dataset, state))["x"][0] == 4
    assert "next_row=4, and start_row=99 is ignored" in caplog.text


def add_mask(row):
    return row | {"loss_mask": np.float32(row["targets"] % 2)}


def test_corpora_without_a_loss_mask_get_one_on_real_tokens(tokens):
    corpora = {"a": open_rows(), "b": open_rows().map(add_mask), "c": open_rows()[3:]}
    rows = gp.MixtureMapDataset(corpora, [(9, {"a": 1}), (30, dict.fromkeys("abc", 1))])
    actual = list_rows(gp.GlobalBatchIterDataset(rows, 4))
    for index, row in enumerate(actual):
        is_masked = index < len(rows) and rows.locate(index)[0] == "b"
        expected = (
            np.array(row["targets"]) % 2 if is_masked else row["inputs_segment_ids"]
        )
        assert row["loss_mask"] == np.minimum(expected, 1).tolist()
    assert {row["loss_mask"].dtype for row in rows} == {np.dtype("f4")}


@pytest.mark.parametrize(
    ("first", "second", "pattern"),
    [
        (
            {"x": [1]},
            {"x": [1], "y": [1]},
            "'b' have the key 'y'.* 'a' have no key 'y'",
        ),
        ({"x": [1], "y": [1]}, {"x": [1]}, "'b' have no key 'y'"),
        # Without segment IDs, the real tokens are unknown.
        ({"x": [1]}, {"x": [1], "loss_mask": [1]}, "'a' have no key 'loss_mask'"),
    ],
)
def test_other_key_differences_name_the_key_and_corpus(first, second, pattern):
    corpora = {"a": make_map_dataset([first]), "b": make_map_dataset([second])}
    with pytest.raises(ValueError, match=pattern):
        gp.MixtureMapDataset(corpora, [(2, {"a": 1, "b": 1})])


@pytest.mark.parametrize("map_functions", [[], [dict]])
def test_corpus_ids_index_the_names_and_are_negative_on_padding(tokens, map_functions):
    corpora = {"web": open_rows(), "code": open_rows().map(dict), "math": open_rows()}
    stages = [(1e1, {"web": 1, "code": 1}), (np.float32(5), {"math": 1})]
    state = get_state_after(
        gp.GlobalBatchIterDataset(gp.MixtureMapDataset(corpora, stages)[1:], 2), 1
    )
    mixture = gp.MixtureMapDataset(corpora, stages, corpus_id_feature="corpus")
    assert mixture.corpus_names == ["code", "math", "web"]
    expected = [mixture.corpus_names.index(mixture.locate(i)[0]) for i in range(15)]
    assert [row["corpus"] for row in mixture] == expected
    rows = pickle.loads(pickle.dumps(mixture))[1:]
    for map_function in map_functions:
        rows = rows.map(map_function)
    dataset = gp.GlobalBatchIterDataset(rows, 10, row_length=12)
    actual = np.concatenate([b["corpus"] for b in restore_iterator(dataset, state)])
    assert actual.dtype == np.int32
    assert actual.tolist() == np.repeat([*expected[3:], -1, -1, -1], 2).tolist()
    with pytest.raises(ValueError, match="corpus_id_feature is 'inputs'"):
        gp.MixtureMapDataset(corpora, stages, corpus_id_feature="inputs")


def test_corpus_may_give_its_last_row_but_no_more():
    corpora = {"a": HUGE_CORPUS[:10]}
    assert gp.MixtureMapDataset(corpora, [(10, {"a": 1})])[9]["x"] == 9
    with pytest.raises(ValueError, match="take 11 rows of the corpus 'a'"):
        gp.MixtureMapDataset(corpora, [(11, {"a": 1})])


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: gp.MixtureMapDataset({"a": a, "b": b}, [(2, {"a": 1, "b": 1})]),
        lambda a, b: grain.MapDataset.mix([a, b]),
        lambda a, b: grain.MapDataset.concatenate([a.repeat(16), b.repeat(16)]),
    ],
)
def test_int64_and_uint64_rows_stay_exact_integers(join):
    def read_values(unsigned_value):
        signed = make_map_dataset([{"x": np.int64([-(2**60) - 1])}])
        unsigned = make_map_dataset([{"x": np.uint64([unsigned_value])}])
        (batch,) = gp.GlobalBatchIterDataset(join(signed, unsigned), 32)
        return batch["x"]

    values = read_values(2**60 + 1)
    assert values.dtype == np.int64
    assert set(values.ravel().tolist()) - {0} == {-(2**60) - 1, 2**60 + 1}
    with pytest.raises(ValueError, match=r"Feature 'x'.* which int64, the common"):
        read_values(2**63)
