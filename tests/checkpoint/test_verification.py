"""Resume verification: the parent's pipeline signature and its element hashes."""

import collections
import itertools
import json

import grain
import numpy as np
import pyarrow as pa
import pytest
import xxhash
from grain import experimental
from pyarrow import parquet

import grain_packing as gp
from grain_packing._src.checkpoint import replay_log
from grain_packing._src.core import conversion
from grain_packing._src.core.ragged import Ragged
from tests.helpers import (
    ScriptedIterDataset,
    concat_split,
    get_state_after,
    get_tokens,
    make_map_dataset,
    make_random_documents,
    pack_in_four_bins,
    parametrize_four_bin_packers,
    restore_iterator,
    to_comparable,
)

DOCUMENTS = make_random_documents(600, 9)
# All element hashes are equal, so only the pipeline signature can detect a change.
IDENTICAL_DOCUMENTS = [{"x": [1, 2, 3]}] * 600


def assert_restore_rejected(old_dataset, new_dataset, row_count=5):
    state = get_state_after(old_dataset, row_count)
    with pytest.raises(ValueError, match="verify_resume=False"):
        next(restore_iterator(new_dataset, state))


def assert_resumes(old_dataset, new_dataset, row_count=5):
    resumed = restore_iterator(new_dataset, get_state_after(old_dataset, row_count))
    expected = itertools.islice(new_dataset, row_count, row_count + 9)
    assert to_comparable(itertools.islice(resumed, 9)) == to_comparable(expected)


def apply_window_shuffle(dataset, seed):
    return experimental.WindowShuffleIterDataset(
        dataset.to_iter_dataset(), window_size=4, seed=seed
    )


@parametrize_four_bin_packers
@pytest.mark.parametrize(
    ("old_transform", "new_transform"),
    [
        (lambda ds: ds.shuffle(0), lambda ds: ds.shuffle(1)),
        (lambda ds: ds.seed(0).shuffle(), lambda ds: ds.seed(1).shuffle()),
        (lambda ds: ds.shuffle(0), lambda ds: ds),
        (lambda ds: ds.repeat(2).shuffle(0), lambda ds: ds.repeat(3).shuffle(0)),
        (lambda ds: ds[0::2], lambda ds: ds),
        (lambda ds: ds[0::2], lambda ds: ds[1::2]),
        (lambda ds: ds[:300], lambda ds: ds),
        (
            lambda ds: make_map_dataset(ds.shuffle(0)),
            lambda ds: make_map_dataset(ds.shuffle(1)),
        ),
        (
            lambda ds: apply_window_shuffle(ds, 0),
            lambda ds: apply_window_shuffle(ds, 1),
        ),
        (
            lambda ds: grain.MapDataset.mix([ds, ds], [1, 2]),
            lambda ds: grain.MapDataset.mix([ds, ds], [2, 1]),
        ),
    ],
)
def test_rejects_changed_pipeline_signature_with_identical_elements(
    pack, old_transform, new_transform
):
    assert_restore_rejected(
        pack(old_transform(make_map_dataset(IDENTICAL_DOCUMENTS)), 8),
        pack(new_transform(make_map_dataset(IDENTICAL_DOCUMENTS)), 8),
    )


def test_rejects_documents_appended_upstream_of_shuffle():
    def make_dataset(document_count):
        documents = make_map_dataset(range(document_count)).map(lambda n: {"x": [n]})
        return concat_split(documents.shuffle(0), 8)

    leading_tokens = [
        get_tokens(itertools.islice(make_dataset(n), 5)) for n in (900_000, 900_300)
    ]
    assert leading_tokens[0] == leading_tokens[1]
    assert_restore_rejected(make_dataset(900_000), make_dataset(900_300))


@parametrize_four_bin_packers
@pytest.mark.parametrize(
    ("make_old_parent", "make_new_parent"),
    [
        (
            lambda: make_map_dataset(DOCUMENTS[:400]),
            lambda: make_map_dataset(DOCUMENTS),
        ),
        (
            lambda: make_map_dataset(DOCUMENTS[:400])[1::2].repeat(),
            lambda: make_map_dataset(DOCUMENTS)[1::2].repeat(),
        ),
        (
            lambda: make_map_dataset(DOCUMENTS[:400]).shuffle(0),
            lambda: grain.MapDataset.concatenate(
                [
                    make_map_dataset(DOCUMENTS[:400]).shuffle(0),
                    make_map_dataset(DOCUMENTS[400:]),
                ]
            ),
        ),
        (
            lambda: make_map_dataset(DOCUMENTS).shuffle(0),
            lambda: make_map_dataset(DOCUMENTS).shuffle(0).repeat(),
        ),
        (
            lambda: make_map_dataset(DOCUMENTS).shuffle(0).repeat(2)[1::3],
            lambda: make_map_dataset(DOCUMENTS).shuffle(0).repeat(5)[1::3].map(dict),
        ),
        (
            lambda: make_map_dataset(DOCUMENTS).repeat()[:700],
            lambda: make_map_dataset(DOCUMENTS).repeat()[:900],
        ),
    ],
)
def test_resumes_with_appended_data(pack, make_old_parent, make_new_parent):
    assert_resumes(pack(make_old_parent(), 16), pack(make_new_parent(), 16))


@parametrize_four_bin_packers
@pytest.mark.parametrize("delta", [1, -1, 2**31, 0.5])
@pytest.mark.parametrize("index", [1, 7, 18])
def test_rejects_single_changed_value(pack, index, delta):
    changed_values = np.arange(20.0)
    changed_values[index] += delta
    assert_restore_rejected(
        pack([{"x": np.arange(20.0)}] * 99, 40), pack([{"x": changed_values}] * 99, 40)
    )


@pytest.mark.parametrize("chunk_size", [4, 2**20])
def test_element_hash_depends_only_on_values(chunk_size, monkeypatch):
    monkeypatch.setattr(replay_log, "_HASH_CHUNK_SIZE", chunk_size)
    values = [[1, 2, 3], [], [2, 1, 3], [2**40, 1], [2**40 + 1, 1], list(range(9))]
    element_hashes = replay_log.hash_elements(conversion.make_column(values)).tolist()
    assert len(set(element_hashes)) == len(values)
    for value, element_hash in zip(values, element_hashes):
        dtype = np.uint8 if max(value, default=0) < 256 else np.float64
        assert (
            replay_log.hash_elements(conversion.make_column([np.array(value, dtype)]))
            == element_hash
        )


def compute_reference_hash(values):
    is_int32 = all(-(2**31) <= value < 2**31 for value in values)
    data = np.array(values, "<i4" if is_int32 else "<f8").tobytes()
    return xxhash.xxh3_64_intdigest(data) if values else 0


@pytest.mark.parametrize(
    "dtype", ["i1", "u2", ">u2", "i4", ">i4", "u4", ">u4", "i8", "u8"]
)
@pytest.mark.parametrize("outlier", ["none", "min", "max"])
@pytest.mark.parametrize("layout", ["contiguous", "strided", "sparse", "two buffers"])
def test_integer_hashes_match_the_reference(dtype, outlier, layout):
    buffer = np.arange(100).astype(dtype)
    if outlier != "none":
        buffer[6] = getattr(np.iinfo(dtype), outlier)
    if layout == "strided":
        buffer = buffer.repeat(2)[::2]
    starts = np.array([90 if layout == "sparse" else 9, 5, 3, 2])
    sizes = np.array([4, 3, 0, 2])
    column = Ragged([buffer], None, starts, sizes)
    if layout == "two buffers":
        column = Ragged([buffer, buffer.copy()], np.array([0, 1, 0, 1]), starts, sizes)
    values = [buffer[start:][:size].tolist() for start, size in zip(starts, sizes)]
    expected = list(map(compute_reference_hash, values))
    assert replay_log.hash_elements(column).tolist() == expected


@pytest.mark.parametrize("chunk_size", [4, 2**20])
def test_scattered_int32_is_hashed_in_place(chunk_size, monkeypatch):
    monkeypatch.setattr(replay_log, "_HASH_CHUNK_SIZE", chunk_size)
    spans = (None, np.array([90, 2]), np.array([9, 3]))
    expected = replay_log.hash_elements(Ragged([np.arange(100.0)], *spans))
    monkeypatch.delattr(Ragged, "gather_values")
    actual = replay_log.hash_elements(Ragged([np.arange(100, dtype="i4")], *spans))
    assert actual.tolist() == expected.tolist()


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Parquet paths by corpus name. Token IDs are offset by `corpus_index * 10**6`."""
    paths = {}
    for corpus_index, name in enumerate("abc"):
        paths[name] = tmp_path_factory.mktemp(name) / "part.parquet"
        table = pa.table(
            {"x": [element["x"] + corpus_index * 10**6 for element in DOCUMENTS]}
        )
        parquet.write_table(table, paths[name], row_group_size=50)
    return paths


@parametrize_four_bin_packers
def test_parquet_signature_includes_shard_but_not_path_or_epochs(
    pack, corpora, tmp_path
):
    def make_dataset(paths, host_count=1, **options):
        shard = grain.sharding.ShardOptions(0, host_count)
        return pack(
            gp.ParquetIterDataset(paths, "x", shard_options=shard, **options), 16
        )

    path, copy_path = corpora["a"], tmp_path / "copy.parquet"
    copy_path.write_bytes(path.read_bytes())
    assert_restore_rejected(make_dataset(path, host_count=2), make_dataset(path))
    assert_restore_rejected(
        make_dataset(path, host_count=2),
        make_dataset([path, corpora["b"]], host_count=2),
    )
    assert_resumes(make_dataset(path), make_dataset([path, corpora["b"]]))
    assert_resumes(
        make_dataset(path, 2, seed=1), make_dataset(copy_path, 2, seed=1, num_epochs=3)
    )


def make_parquet_mixture(corpora, weights, seeds=None, named=False):
    components = {
        name: gp.ParquetIterDataset(corpora[name], "x", seed=(seeds or {}).get(name, 0))
        for name in weights
    }
    if named:
        return concat_split(grain.IterDataset.mix(components, weights), 16)
    mixed = grain.IterDataset.mix(list(components.values()), list(weights.values()))
    return concat_split(mixed, 16)


def count_tokens_across_stages(stages):
    """Resumes each of `stages` from the previous one's state, and counts each token."""
    token_counts, state = collections.Counter(), None
    for stage in stages:
        iterator = restore_iterator(stage, state) if state else iter(stage)
        token_counts.update(get_tokens(itertools.islice(iterator, 20)))
        state = iterator.get_state()
    return token_counts


def assert_only_split_documents_repeat(stages):
    token_counts = count_tokens_across_stages(stages)
    assert token_counts.total() - len(token_counts) < 9 * (len(stages) - 1)


@pytest.mark.parametrize(
    "weights", [{"c": 1, "a": 1, "b": 1}, {"b": 1, "a": 1}, {"a": 3, "b": 1}]
)
def test_resumes_reordered_parquet_corpora(corpora, weights):
    stages = [
        make_parquet_mixture(corpora, stage_weights)
        for stage_weights in ({"a": 1, "b": 1}, weights)
    ]
    assert_only_split_documents_repeat(stages)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("seeds", [{"a": 1}, {"a": 1, "b": 1}])
def test_rejects_changed_seed_with_changed_weights(corpora, seeds, named):
    assert_restore_rejected(
        make_parquet_mixture(corpora, {"a": 1, "b": 1}, named=named),
        make_parquet_mixture(corpora, {"a": 1, "b": 2}, seeds, named),
    )


@pytest.mark.parametrize("named", [False, True])
def test_resumes_corpus_omitted_from_intermediate_stages(corpora, named):
    stage_corpora = ["abc", "ab", "b", "abc"]
    assert_only_split_documents_repeat(
        [
            make_parquet_mixture(corpora, dict.fromkeys(names, 1), named=named)
            for names in stage_corpora
        ]
    )


def test_rejects_renamed_corpus(corpora):
    renamed = {"a": corpora["a"], "z": corpora["b"]}
    assert_restore_rejected(
        make_parquet_mixture(corpora, {"a": 1, "b": 1}, named=True),
        make_parquet_mixture(renamed, {"a": 1, "z": 1}, named=True),
    )


def test_opaque_streams_resume_only_by_name():
    corpus_a, corpus_b = (
        ScriptedIterDataset(DOCUMENTS[:300]),
        ScriptedIterDataset(DOCUMENTS[300:]),
    )

    def make_mixture(components, weights):
        return concat_split(grain.IterDataset.mix(components, weights), 16)

    assert_restore_rejected(
        make_mixture([corpus_a, corpus_b], [1, 1]),
        make_mixture([corpus_b, corpus_a], [1, 2]),
    )
    assert_only_split_documents_repeat(
        [
            make_mixture({"a": corpus_a, "b": corpus_b}, {"a": 1, "b": weight})
            for weight in (1, 2)
        ]
    )


def test_distinguishes_interleaved_corpora_by_file(corpora):
    def make_mixture(names, weights):
        components = [
            experimental.InterleaveIterDataset(
                make_map_dataset([str(corpora[name])]).map(
                    experimental.ParquetIterDataset
                ),
                cycle_length=1,
            )
            for name in names
        ]
        return concat_split(grain.IterDataset.mix(components, weights), 16)

    assert_only_split_documents_repeat(
        [make_mixture("ab", [1, 1]), make_mixture("ba", [1, 2])]
    )


@pytest.mark.parametrize("name", ["concat_then_split", "bin_pack"])
def test_rejects_version_2_state_on_changed_data(name):
    from tests.checkpoint.test_released_states import FIXTURE_DIRECTORY, make_source

    state = json.loads((FIXTURE_DIRECTORY / "states_v2.json").read_text())[name][
        "state"
    ]
    changed_parent = make_source(900).map(lambda element: {"x": element["x"] + 1})
    pack = concat_split if name == "concat_then_split" else pack_in_four_bins
    with pytest.raises(ValueError, match="Checkpoint mismatch in the input data"):
        next(restore_iterator(pack(changed_parent, 64), state))


def test_resumes_version_2_mixture_with_changed_weights():
    from tests.checkpoint.test_released_states import FIXTURE_DIRECTORY, make_source

    entries = json.loads((FIXTURE_DIRECTORY / "states_v2.json").read_text())
    state = entries["concat_then_split, mixed"]["state"]
    corpora = {"a": make_source(300), "b": make_source(500).shuffle(1)}
    components = {name: corpus.to_iter_dataset() for name, corpus in corpora.items()}
    rows = concat_split(grain.IterDataset.mix(components, {"a": 3, "b": 1}), 512)
    tokens = next(restore_iterator(rows, state))["x"]
    for name, corpus_state in state["mixture"]["parent"]["parents"].items():
        assert corpora[name][corpus_state["next_index"]]["x"][0] in tokens
