"""Global batches as `jax.Array`s."""

import subprocess
import sys

import grain
import jax
import numpy as np
import pytest

import grain_packing as gp
from tests.helpers import (
    ROOT,
    RecordingSource,
    find_free_address,
    make_map_dataset,
    restore_iterator,
)
from tests.on_processes import PROCESS_COUNT

ROWS = [{"x": [n, n], "meta": {"id": n}} for n in range(40)]


@pytest.fixture
def sharding():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))


def test_rows_reach_their_devices_on_meshes_that_span_processes():
    command = [sys.executable, "-m", "tests.on_processes", find_free_address()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([*command, str(index)], cwd=ROOT, **pipes)
        for index in range(PROCESS_COUNT)
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all("checked 29 shardings" in output for output in outputs), outputs


def test_next_transfer_starts_early_but_is_not_in_the_state(sharding, monkeypatch):
    transferred = []
    make_array = jax.make_array_from_callback

    def record_transfer(*args):
        transferred.append(make_array(*args))
        return transferred[-1]

    monkeypatch.setattr(jax, "make_array_from_callback", record_transfer)
    rows = make_map_dataset([{"x": n} for n in range(40)])
    dataset = gp.GlobalBatchIterDataset(rows, 2, sharding=sharding)
    iterator = iter(dataset)
    assert next(iterator)["x"].tolist() == [0, 1]
    assert [array.tolist() for array in transferred] == [[0, 1], [2, 3]]
    state = iterator.get_state()
    assert next(iterator)["x"] is transferred[1]
    iterator.set_state(state)
    for resumed in iterator, restore_iterator(dataset, state):
        assert next(resumed)["x"].tolist() == [2, 3]


def test_failed_read_raises_only_when_its_batch_is_due(sharding):
    class FailingSource(RecordingSource):
        is_available = False

        def __getitem__(self, index):
            if index == 5 and not self.is_available:
                raise OSError("outage")
            return super().__getitem__(index)

    source = FailingSource(ROWS)
    iterator = iter(
        gp.GlobalBatchIterDataset(make_map_dataset(source), 4, sharding=sharding)
    )
    batches = [next(iterator)]
    with pytest.raises(OSError, match="outage"):
        next(iterator)
    source.is_available = True
    ids = [batch["meta"]["id"] for batch in [*batches, *iterator]]
    assert np.ravel(ids).tolist() == list(range(40))


def test_element_spec_describes_the_global_arrays(sharding):
    dataset = gp.GlobalBatchIterDataset(make_map_dataset(ROWS), 4, sharding=sharding)
    spec, batch = grain.experimental.get_element_spec(dataset), next(iter(dataset))
    assert isinstance(batch["x"], jax.Array)
    assert (spec["x"].shape, spec["x"].dtype) == (batch["x"].shape, batch["x"].dtype)


@pytest.mark.parametrize(
    ("value", "pattern"), [(2**31, "jax_enable_x64"), ("text", "hold only numbers")]
)
def test_rejects_values_that_jax_cannot_hold(sharding, value, pattern):
    rows = make_map_dataset([{"id": value}])
    with pytest.raises(ValueError, match=f"Feature 'id'.*{pattern}"):
        list(gp.GlobalBatchIterDataset(rows, 1, sharding=sharding))


def test_rejects_invalid_sharding_arguments(sharding):
    rows, whole = make_map_dataset(ROWS), grain.sharding.NoSharding()
    with pytest.raises(ValueError, match="Both sharding and shard_options"):
        gp.GlobalBatchIterDataset(rows, 4, sharding=sharding, shard_options=whole)
    with pytest.raises(ValueError, match=r"Pass a jax.NamedSharding"):
        gp.GlobalBatchIterDataset(rows, 4, sharding=jax.P("data"))
