"""The recipe in `docs/multi-host.md` that resumes streams on another host count."""

import ast
import importlib.metadata
import itertools
import re
from unittest import mock

import grain
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pytest
from grain import experimental
from grain.sharding import ShardOptions
from pyarrow import parquet

import grain_packing as gp
from tests.helpers import (
    ROOT,
    concat_split,
    get_tokens,
    make_map_dataset,
    make_random_documents,
    needs_grain_19,
    parametrize_four_bin_packers,
    restore_iterator,
    round_trip_json,
)
from tests.test_docs import CODE_BLOCK_PATTERN

pytestmark = needs_grain_19
describes_grain_bug = pytest.mark.skipif(
    importlib.metadata.version("grain") != "0.2.19", reason="may be fixed in Grain"
)

SECTION_TITLE = "Resume a stream on another host count"
SHARD_COUNT = 4
BATCH_SIZE = 12
DOCUMENTS = make_random_documents(160, 16)
ALL_TOKENS = np.concatenate([element["x"] for element in DOCUMENTS])


PAGE = (ROOT / "docs/multi-host.md").read_text()
# The block is tagged "py", so `test_docs` does not run it under an older Grain.
RECIPE, RECIPE_OUTPUT = re.search(
    rf"## {SECTION_TITLE}\n.*?```py\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL
).groups()


def load_documented_iterator_class():
    statements = ast.parse(RECIPE).body
    (class_definition,) = (s for s in statements if isinstance(s, ast.ClassDef))
    namespace = {"grain": grain}
    exec(ast.unparse(class_definition), namespace)
    return namespace[class_definition.name]


ShardedIterator = load_documented_iterator_class()


def is_kept(element):
    return element["x"][0] % 3 > 0


def make_list_shards(shard_count=SHARD_COUNT):
    documents = make_map_dataset(DOCUMENTS).shuffle(0)
    return [documents[index::shard_count] for index in range(shard_count)]


def make_unequal_shards():
    """Returns shards that end at different steps. The last one is empty."""
    boundaries = itertools.pairwise([0, 90, 100, 160, 160])
    return [make_map_dataset(DOCUMENTS)[start:stop] for start, stop in boundaries]


@pytest.fixture(params=["token file", "filter", "parquet", "unequal shards"])
def shards_and_tokens(request, tmp_path):
    """The documents of each shard, and all of their tokens in ascending order."""
    indices = range(SHARD_COUNT)
    tokens = ALL_TOKENS
    if request.param == "token file":
        np.save(tmp_path / "tokens.npy", tokens)
        offsets = np.cumsum([0, *(len(element["x"]) for element in DOCUMENTS)])
        source = gp.TokenDataSource(tmp_path / "tokens.npy", offsets=offsets)
        documents = make_map_dataset(source).shuffle(0).map(rename_tokens)
        shards = [documents[index::SHARD_COUNT] for index in indices]
    elif request.param == "filter":
        shards = [shard.filter(is_kept) for shard in make_list_shards()]
        tokens = np.concatenate([e["x"] for e in DOCUMENTS if is_kept(e)])
    elif request.param == "parquet":
        path = tmp_path / "part.parquet"
        parquet.write_table(pa.Table.from_pylist(DOCUMENTS), path, row_group_size=25)
        options = [ShardOptions(index, SHARD_COUNT) for index in indices]
        shards = [
            gp.ParquetIterDataset(path, "x", seed=0, shard_options=o) for o in options
        ]
    else:
        shards = make_unequal_shards()
    return shards, tokens.tolist()


def rename_tokens(element):
    return {"x": element["tokens"]}


def interleave_packers(pack, shards, cycle_length=SHARD_COUNT):
    packers = [pack(shard, 16) for shard in shards]
    return experimental.InterleaveIterDataset(packers, cycle_length=cycle_length)


def make_hosts(rows, host_count, iterator_class=ShardedIterator, batch_size=BATCH_SIZE):
    options = [ShardOptions(index, host_count) for index in range(host_count)]
    return [iterator_class(rows, batch_size, shard) for shard in options]


def read_batches(hosts, step_count=None):
    return [batch for host in hosts for batch in itertools.islice(host, step_count)]


def read_sorted_rows(hosts):
    return sorted(
        row.tolist() for batch in read_batches(hosts, 1) for row in batch["x"]
    )


def transfer_shard_states(old_hosts, new_hosts):
    states = {}
    for host in old_hosts:
        states |= round_trip_json(host.get_shard_states())
    for index, host in enumerate(new_hosts):
        keys = [key for key in states if int(key) % len(new_hosts) == index]
        host.set_shard_states({key: states[key] for key in keys})


def patch_process(index, count):
    """Changes Grain's view of the processes. Orbax still runs in a single one."""
    name = "grain._src.core.sharding.get_process_index_and_count"
    return mock.patch(name, return_value=(index, count))


def save_checkpoint(hosts, directory):
    # All processes write into one directory, which Orbax would create only once.
    directory.mkdir()
    for index, host in enumerate(hosts):
        with patch_process(index, len(hosts)):
            grain.checkpoint.CheckpointHandler().save(directory, host)


def restore_checkpoint(hosts, directory, process_count=None):
    with ocp.Checkpointer(grain.checkpoint.CheckpointHandler()) as checkpointer:
        for host in hosts:
            index = host.shard_options.shard_index
            with patch_process(index, process_count or len(hosts)):
                args = grain.checkpoint.CheckpointRestore(host)
                checkpointer.restore(directory, args=args)


def test_recipe_prints_documented_output(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    exec(CODE_BLOCK_PATTERN.search(PAGE)[1], namespace)
    capsys.readouterr()
    exec(RECIPE, namespace)
    assert capsys.readouterr().out == RECIPE_OUTPUT


@parametrize_four_bin_packers
@pytest.mark.parametrize(("old_count", "new_count"), [(4, 2), (2, 3)])
def test_each_token_comes_once_from_early_and_late_checkpoints(
    pack, shards_and_tokens, old_count, new_count, tmp_path
):
    shards, expected_tokens = shards_and_tokens
    rows = interleave_packers(pack, shards)
    old_hosts, tokens, emitted_counts = make_hosts(rows, old_count), [], []
    # The last checkpoint follows a step at which every host has ended.
    for step in itertools.count():
        save_checkpoint(old_hosts, tmp_path / str(step))
        emitted_counts.append(len(tokens))
        if emitted_counts[-2:] == [len(tokens)] * 2:
            break
        tokens += get_tokens(read_batches(old_hosts, 1))
    assert step > 4
    for saved_step in (0, 2, step - 2, step):
        new_hosts = make_hosts(rows, new_count)
        restore_checkpoint(new_hosts, tmp_path / str(saved_step))
        remaining_tokens = get_tokens(read_batches(new_hosts))
        emitted_tokens = tokens[: emitted_counts[saved_step]]
        assert sorted(emitted_tokens + remaining_tokens) == expected_tokens


@parametrize_four_bin_packers
def test_each_token_comes_once_across_a_restart_at_every_step(pack, tmp_path):
    rows = interleave_packers(pack, make_unequal_shards())
    hosts, tokens = make_hosts(rows, 4), []
    for step, host_count in enumerate([2, 2, 1, 4, 3] * 3):
        tokens += get_tokens(read_batches(hosts, 1))
        save_checkpoint(hosts, tmp_path / str(step))
        hosts = make_hosts(rows, host_count)
        restore_checkpoint(hosts, tmp_path / str(step))
    assert sorted(tokens) == ALL_TOKENS.tolist()


@parametrize_four_bin_packers
def test_repeated_shards_give_the_same_global_batches_on_any_host_count(pack):
    rows = interleave_packers(pack, [shard.repeat() for shard in make_list_shards()])
    reference_hosts = make_hosts(rows, 1, experimental.ElasticIterator)
    hosts = make_hosts(rows, 4, experimental.ElasticIterator)
    for host_count in (2, 4, 1, 2):
        for _ in range(3):
            assert read_sorted_rows(hosts) == read_sorted_rows(reference_hosts)
        old_hosts = hosts
        hosts = make_hosts(rows, host_count, experimental.ElasticIterator)
        transfer_shard_states(old_hosts, hosts)


@describes_grain_bug
def test_grain_alone_repeats_finished_shards():
    rows = interleave_packers(concat_split, make_list_shards())
    old_hosts = make_hosts(rows, 4, experimental.ElasticIterator)
    tokens = get_tokens(read_batches(old_hosts))
    new_hosts = make_hosts(rows, 2, experimental.ElasticIterator)
    transfer_shard_states(old_hosts, new_hosts)
    assert sorted(get_tokens(read_batches(new_hosts))) == sorted(tokens)


@describes_grain_bug
def test_short_cycle_loses_the_positions_of_waiting_shards(tmp_path):
    rows = interleave_packers(concat_split, make_list_shards(), cycle_length=1)
    old_hosts, hosts, new_hosts = (make_hosts(rows, count) for count in (4, 2, 2))
    batches = read_batches(old_hosts, 2)
    transfer_shard_states(old_hosts, hosts)
    save_checkpoint(hosts, tmp_path / "0")
    restore_checkpoint(new_hosts, tmp_path / "0")
    tokens = get_tokens(batches + read_batches(new_hosts))
    assert len(tokens) > len(set(tokens))


@parametrize_four_bin_packers
@pytest.mark.parametrize("new_shard_count", [2, 8])
def test_rejects_another_shard_count(pack, new_shard_count):
    old_hosts = make_hosts(interleave_packers(pack, make_list_shards()), 4)
    read_batches(old_hosts, 2)
    shards = make_list_shards(new_shard_count)
    new_hosts = make_hosts(interleave_packers(pack, shards, new_shard_count), 2)
    transfer_shard_states(old_hosts, new_hosts)
    for host in new_hosts:
        with pytest.raises(ValueError, match="Checkpoint mismatch"):
            next(host)


@pytest.mark.parametrize(("old_count", "new_count"), [(4, 2), (2, 4)])
def test_rejects_other_groups_on_the_same_processes(old_count, new_count, tmp_path):
    rows = interleave_packers(concat_split, make_list_shards())
    old_hosts, new_hosts = make_hosts(rows, old_count), make_hosts(rows, new_count)
    read_batches(old_hosts, 2)
    save_checkpoint(old_hosts * (4 // old_count), tmp_path / "0")
    for host in new_hosts:
        with pytest.raises((ValueError, IndexError)):
            restore_checkpoint([host], tmp_path / "0", process_count=4)
            next(host)


@parametrize_four_bin_packers
def test_resharding_errors_name_the_section(pack):
    iterator = iter(pack(make_list_shards()[0], 16))
    next(iterator)
    with pytest.raises(ValueError, match=SECTION_TITLE):
        iterator.get_shard_states()
    restored = restore_iterator(pack(make_list_shards(2)[0], 16), iterator.get_state())
    with pytest.raises(ValueError, match=SECTION_TITLE):
        next(restored)
