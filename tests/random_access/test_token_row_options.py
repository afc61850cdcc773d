"""`exclude`, `mask_paths` and `max_sequences_per_bin` of TokenRowsMapDataset."""

import itertools
import json
import pickle
from unittest import mock

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_packing as gp
from grain_packing._src.random_access import token_rows
from tests.helpers import to_comparable

EOS, BOS = 1, 2
LENGTH = 16


def make_reference_row(spans, length, special_ids, excluded, has_masks, limit):
    """Builds a row pair by pair, from the `spans` that it has without options."""
    eos, bos = special_ids
    slots, segment_count, position = [], 0, 0
    for path, start, stop in spans:
        tokens, mask = np.load(path), np.load(path.replace(".npy", ".mask.npy"))
        is_continuation = False
        for index in range(start, stop - 1):
            token, target = tokens[index], tokens[index + 1]
            crosses_boundary = token == eos and bos in (None, target)
            if crosses_boundary or {(path, index), (path, index + 1)} & excluded:
                is_continuation = False
                continue
            starts_segment = not is_continuation or (eos is None and token == bos)
            if starts_segment and segment_count != limit:
                segment_count, position = segment_count + 1, 0
            slots.append((token, target, segment_count, position, mask[index + 1]))
            is_continuation, position = True, position + 1
    slots += [(0,) * 5] * (length - len(slots))
    keys = ["inputs", "targets", "inputs_segment_ids", "inputs_positions", "loss_mask"]
    return dict(zip(keys if has_masks else keys[:-1], np.int32(slots).T))


def write_file(directory, name, tokens, dtype="u2"):
    """Writes tokens and their mask, and returns both paths."""
    path, mask_path = f"{directory}/{name}.npy", f"{directory}/{name}.mask.npy"
    np.save(path, np.array(tokens, dtype))
    np.save(mask_path, np.random.default_rng(len(tokens)).random(len(tokens)) < 0.5)
    return path, mask_path


@given(
    st.lists(
        st.lists(st.sampled_from([0, 0, 0, EOS, BOS]), max_size=30),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 12),
    st.sampled_from([(None, None), (EOS, None), (None, BOS), (EOS, BOS), (EOS, EOS)]),
    st.sampled_from([None, 0]),
    st.data(),
)
def test_rows_equal_reference(
    tmp_path_factory, templates, length, special_ids, seed, data
):
    directory, unique_tokens = tmp_path_factory.mktemp("rows"), itertools.count(3)
    files = [[t or next(unique_tokens) for t in file] for file in [*templates, [0, 0]]]
    paths, mask_paths = zip(*(write_file(directory, *f) for f in enumerate(files)))
    exclude, excluded = [], set()
    for index in data.draw(st.lists(st.integers(0, len(files) - 1), max_size=4)):
        size = len(files[index])
        start = data.draw(st.integers(0, size))
        stop = data.draw(st.integers(start, min(size, start + 6)))
        entry = gp.FileSpan(paths[index], start, stop)
        if data.draw(st.integers(0, 5)) == 5:
            entry, start, stop = paths[index], 0, size
        exclude.append(entry)
        excluded |= {(paths[index], offset) for offset in range(start, stop)}
    has_masks = data.draw(st.booleans())
    limit = data.draw(st.sampled_from([None, 1, 2, 3]))
    options = dict(zip(("eos_id", "bos_id"), special_ids), length=length, seed=seed)

    plain = gp.TokenRowsMapDataset(paths, num_epochs=2, **options)
    rows = gp.TokenRowsMapDataset(
        paths,
        num_epochs=2,
        exclude=exclude,
        mask_paths=mask_paths if has_masks else None,
        max_sequences_per_bin=limit,
        **options,
    )
    expected = [
        make_reference_row(spans, length, special_ids, excluded, has_masks, limit)
        for spans in map(plain.locate, range(len(plain)))
    ]
    assert to_comparable(rows) == to_comparable(expected)
    assert to_comparable([rows[-1]]) == to_comparable(expected[-1:])
    assert to_comparable(rows.batch(3)) == to_comparable(
        grain.MapDataset.source(expected).batch(3)
    )


def write_corpus(directory, name, dtype="u2"):
    """Returns the paths of three files of 200 tokens, and those of their masks."""
    rng = np.random.default_rng(list(name.encode()))
    tokens = np.where(rng.random(600) < 0.2, EOS, rng.integers(3, 50_000, 600))
    parts = enumerate(np.split(tokens, 3))
    return zip(*(write_file(directory, f"{name}{i}", part, dtype) for i, part in parts))


def make_rows(paths, **options):
    return gp.TokenRowsMapDataset(paths, length=LENGTH, eos_id=EOS, seed=0, **options)


def make_option_sets(paths, mask_paths):
    option_sets = [
        {"exclude": [paths[1], gp.FileSpan(paths[0], 20, 90)]},
        {"mask_paths": mask_paths},
        {"max_sequences_per_bin": 2},
    ]
    return [{}, *option_sets, option_sets[0] | option_sets[1] | option_sets[2]]


def test_views_pickles_and_global_batches_have_the_same_rows(tmp_path):
    paths, mask_paths = write_corpus(tmp_path, "a")
    rows = make_rows(paths, **make_option_sets(paths, mask_paths)[-1])
    view = pickle.loads(pickle.dumps(rows.shuffle(1)[1:].repeat(2)))
    expected = grain.MapDataset.source(list(rows)).shuffle(1)[1:].repeat(2)
    assert to_comparable(view) == to_comparable(expected)
    batches = gp.GlobalBatchIterDataset(view, 8)
    assert to_comparable(batches) == to_comparable(
        gp.GlobalBatchIterDataset(expected, 8)
    )
    assert grain.experimental.get_element_spec(batches)["loss_mask"].dtype == np.int32


@pytest.mark.parametrize("is_mixture", [False, True])
def test_checkpoint_restores_across_a_change_of_options(tmp_path, is_mixture):
    paths, mask_paths = write_corpus(tmp_path, "a")
    datasets = []
    for options in make_option_sets(paths, mask_paths):
        rows = make_rows(paths, **options).shuffle(2)
        if is_mixture:
            rows = gp.MixtureMapDataset({"a": rows}, [(32, {"a": 1})])
        datasets.append(gp.GlobalBatchIterDataset(rows, 4))
    for saved, restored in itertools.permutations(datasets, 2):
        first, second = iter(saved), iter(restored)
        next(first)
        second.set_state(first.get_state())
        assert to_comparable(second) == to_comparable(restored)[1:]


def test_corpora_with_different_options_share_one_read(tmp_path):
    corpora = {}
    for name, dtype, limit in ("a", "u2", 1), ("b", "u4", None), ("c", "u2", 3):
        paths, mask_paths = write_corpus(tmp_path, name, dtype)
        corpora[name] = make_rows(
            paths,
            exclude=[gp.FileSpan(paths[0], 30, 150), *paths[1 : limit or 1]],
            mask_paths=None if name == "c" else mask_paths,
            max_sequences_per_bin=limit,
        )
    rows = gp.MixtureMapDataset(corpora, [(90, dict.fromkeys(corpora, 1))])
    expected = [corpora[name][row] for name, row in map(rows.locate, range(90))]
    for row in expected:
        row.setdefault("loss_mask", np.int32(row["inputs_segment_ids"] > 0))
    with mock.patch.object(
        token_rows, "submit_columns", wraps=token_rows.submit_columns
    ) as submit_columns:
        batch = rows.batch(90)[0]
    assert submit_columns.call_count == 1
    assert to_comparable([batch]) == to_comparable(
        grain.MapDataset.source(expected).batch(90)
    )


@pytest.mark.parametrize("corpus_indices", [[0, 1] * 20, [0] * 5, [0], [1] * 5])
def test_shared_reader_masks_no_token_of_corpus_without_masks(tmp_path, corpus_indices):
    paths, mask_paths = write_corpus(tmp_path, "a")
    corpora = [make_rows(paths), make_rows(paths, mask_paths=mask_paths)]
    reader = token_rows.TokenRowReader([c.row_view.source.corpus for c in corpora])
    row_indices = np.arange(len(corpus_indices)) % len(corpora[0])
    batch = reader.submit_rows(np.array(corpus_indices), row_indices).result()
    for mask, corpus, index in zip(batch["loss_mask"], corpus_indices, row_indices):
        row = corpora[corpus][index]
        assert np.array_equal(mask, row.get("loss_mask", row["inputs_segment_ids"] > 0))


def test_excluded_tokens_are_not_requested_from_object_storage(tmp_path, server):
    paths, mask_paths = write_corpus(tmp_path, "a")
    urls, mask_urls = (
        [path.replace(str(tmp_path), server.url) for path in group]
        for group in (paths, mask_paths)
    )
    expected = make_rows(paths, **make_option_sets(paths, mask_paths)[-1])
    rows = make_rows(urls, **make_option_sets(urls, mask_urls)[-1])
    server.requests.clear()
    assert to_comparable([rows.batch(len(rows))[0]]) == to_comparable(
        expected.batch(len(rows))
    )
    spans = [span for index in range(len(rows)) for span in rows.locate(index)]
    token_count = sum(stop - start for path, start, stop in spans if path == urls[0])
    assert 130 <= token_count < 145
    assert 0 < server.count_bytes_read("a0.npy") <= 2 * token_count
    assert 0 < server.count_bytes_read("a0.mask.npy") <= token_count
    assert not [path for path, _ in server.requests if "a1" in path]


def test_exclude_accepts_each_way_to_name_tokens(tmp_path, monkeypatch):
    (tmp_path / "bad").mkdir()
    paths = [*next(write_corpus(tmp_path, "a"))]
    paths += next(write_corpus(tmp_path / "bad", "b"))
    monkeypatch.chdir(tmp_path)
    spans = [gp.FileSpan(path, 0, 200) for path in paths[3:]]
    expected = to_comparable(make_rows(paths, exclude=spans))
    assert expected != to_comparable(make_rows(paths))
    for exclude in (
        "bad",
        tmp_path / "bad" / "b?.npy",
        np.array(paths[3:]),
        set(spans),
        iter(spans),
        json.loads(json.dumps(spans)),
        ["bad/b0.npy", spans[1:], ("bad/b2.npy", np.int64(3), np.uint8(9))],
    ):
        assert to_comparable(make_rows(paths, exclude=exclude)) == expected


def test_excluding_located_spans_empties_the_row_in_each_copy_of_a_file(tmp_path):
    paths, _ = write_corpus(tmp_path, "a")
    rows = make_rows(paths, exclude=make_rows(paths).locate(5))
    assert rows.locate(5) == []
    assert not any(map(np.any, rows[5].values()))
    repeated = make_rows([paths[0]] * 2, exclude=paths[0])
    assert not any(row["inputs_segment_ids"].any() for row in repeated)


def test_rejects_invalid_options(tmp_path):
    paths, mask_paths = write_corpus(tmp_path, "a")
    for options, error_pattern in (
        ({"exclude": ["missing.npy"]}, r"'missing\.npy', which matches no file.*a0"),
        ({"exclude": tmp_path / "b*"}, "matches no file"),
        ({"exclude": mask_paths[0]}, "matches no file"),
        ({"exclude": [7]}, r"exclude has 7\..*locate"),
        ({"exclude": gp.FileSpan(paths[0], 0, 201)}, "stop.*a0.* is 201.*0 to 200"),
        ({"exclude": [(paths[0], 9, 8)]}, "start.* is 9.*0 to 8"),
        ({"exclude": [(paths[0], -1, 8)]}, "start.* is -1"),
        ({"exclude": [(paths[0], 0.5, 8)]}, r"start.* is 0\.5"),
        ({"mask_paths": mask_paths[:2]}, "has 2 files.*3 token files"),
        ({"max_sequences_per_bin": 0}, "max_sequences_per_bin is 0"),
    ):
        with pytest.raises(ValueError, match=error_pattern):
            make_rows(paths, **options)
