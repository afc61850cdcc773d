"""No thread, fork, interrupt or exit crashes or hangs the process."""

import gc
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.io import transport
from tests import process_scenarios
from tests.helpers import ROOT, interrupt_at_signal_check, run_python


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    process_scenarios.write_corpus(directory)
    return directory


@pytest.mark.parametrize("scenario", ["threads", "fork", "exit"])
def test_each_dataset_survives_scenario(scenario, corpus_directory):
    # Python warns of each fork in a process that has threads.
    command = [sys.executable, "-W", "ignore", "-m", "tests.process_scenarios"]
    process = subprocess.run(
        [*command, scenario, corpus_directory], cwd=ROOT, capture_output=True, text=True
    )
    names = process_scenarios.list_dataset_factories(corpus_directory)
    assert process.stdout.splitlines() == [f"{name}: 0" for name in names], (
        process.stderr
    )
    assert "Traceback" not in process.stderr
    assert process.returncode == 0


FORKED_REQUEST_SCRIPT = """
import sys, grain_packing as gp
from tests.process_scenarios import run_in_child
rows = gp.TokenRowsMapDataset(sys.argv[1], length=8, dtype="u2", seed=0)
batches = iter(gp.GlobalBatchIterDataset(rows, 4))
next(batches), next(batches)

def read_in_child():
    try:
        list(batches)
    except OSError as error:
        print(error, flush=True)

sys.exit(run_in_child(read_in_child))
"""


def test_forked_child_rejects_requests_of_its_parent(tmp_path, server):
    np.arange(9000, dtype="u2").tofile(tmp_path / "a.bin")
    server.latency = 0.2
    output = run_python("-c", FORKED_REQUEST_SCRIPT, f"{server.url}/a.bin")
    assert "Start workers with the 'spawn' method" in output


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupted_remote_read_blocks_no_later_read(tmp_path, server):
    np.arange(99, dtype="u2").tofile(tmp_path / "a.bin")
    source = gp.TokenDataSource(f"{server.url}/a.bin", dtype="u2")
    interrupt_count = 0
    while True:
        try:
            with interrupt_at_signal_check(interrupt_count):
                source[0]
            break
        except KeyboardInterrupt:
            interrupt_count += 1
        # A lock that this thread has leaked blocks another thread, if not itself.
        elements = []
        reader = threading.Thread(target=lambda e=elements: e.append(source[0]))
        reader.daemon = True
        reader.start()
        reader.join(60)
        assert [element["tokens"].tolist() for element in elements] == [[*range(99)]]
    assert interrupt_count > 30


NO_POSIX_SCRIPT = """
import ctypes, mmap, os, sys, grain, jax, tqdm, pyarrow as pa
sys.modules.update(fcntl=None, resource=None)
ctypes.CDLL = None
del mmap.PROT_READ, mmap.MAP_PRIVATE, os.sysconf, os.preadv
sys.platform = "win32"
import grain_packing as gp
for examples in [{"x": [1, 2]}, {"x": [3]}], pa.table({"x": [[1, 2], [3]]}):
    rows = gp.pack(examples, length_struct={"x": 4})
    print(gp.jax.attention_mask(rows["x_segment_ids"]).shape)
"""


def test_import_pack_and_jax_helpers_need_no_posix_module():
    assert run_python("-c", NO_POSIX_SCRIPT) == "(1, 1, 4, 4)\n" * 2


def test_failed_remote_read_keeps_no_caller_alive(tmp_path, server, monkeypatch):
    # A native thread of the client may hold its exception until the next request.
    client_errors = []
    convert_error = transport._convert_error

    def retain_error(url, error):
        client_errors.append(error)
        return convert_error(url, error)

    monkeypatch.setattr(transport, "_convert_error", retain_error)
    np.arange(99, dtype="u2").tofile(tmp_path / "a.bin")
    source = gp.TokenDataSource(f"{server.url}/a.bin", dtype="u2")
    server.fault = lambda path: 404
    with pytest.raises(FileNotFoundError):
        source[0]
    reference = weakref.ref(source)
    del source
    deadline = time.monotonic() + 20
    while reference() is not None and time.monotonic() < deadline:
        gc.collect()
    assert reference() is None
    assert client_errors


INTERRUPTED_THREADS_SCRIPT = """
import signal, sys, grain, grain_packing as gp
from tests.helpers import interrupt_at_signal_check
from tests.process_scenarios import SlowRows
sys.unraisablehook = lambda _: None
dataset = gp.GlobalBatchIterDataset(grain.MapDataset.source(SlowRows())[:3], 2)
list(dataset)
interrupt_count = 0
for check_index in range(500):
    signal.alarm(60)
    iterator = iter(dataset)
    try:
        with interrupt_at_signal_check(check_index):
            next(iterator)
    except KeyboardInterrupt:
        interrupt_count += 1
    assert list(iterator)[-1]["tokens"][:, 0].tolist() == [2, 0]
print(interrupt_count > 100)
"""


def test_interrupted_threaded_read_blocks_no_later_read():
    assert run_python("-c", INTERRUPTED_THREADS_SCRIPT) == "True\n"


EXIT_DURING_OUTAGE_SCRIPT = """
import signal, sys, time, numpy as np, grain_packing as gp
from concurrent import futures
from pathlib import Path
from tests.range_server import RangeServer
signal.alarm(120)
directory = Path(sys.argv[1])
np.arange(99, dtype="u2").tofile(directory / "a.bin")
with RangeServer(directory).serve_in_thread() as server:
    source = gp.TokenDataSource(f"{server.url}/a.bin", dtype="u2")
    rejected_paths = []
    server.fault = lambda path: rejected_paths.append(path) or 503
    # Python joins this thread at exit, as it does Grain's.
    future = futures.ThreadPoolExecutor().submit(source.__getitem__, 0)
    future.add_done_callback(lambda _: print(type(future.exception()).__name__))
    while len(rejected_paths) < 2:
        time.sleep(0.01)
"""


def test_exit_does_not_wait_for_the_end_of_an_outage(tmp_path):
    assert run_python("-c", EXIT_DURING_OUTAGE_SCRIPT, tmp_path) == "StorageError\n"
