"""Pages that cannot be read, and mounts that reject mappings, crash no process."""

import contextlib
import ctypes.util
import errno
import itertools
import mmap
import os
import pickle
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import grain_packing as gp
from grain_packing._src.core.spans import Spans
from grain_packing._src.io import local, memory_map
from tests import megatron_files
from tests.helpers import ROOT, make_random_documents, run_python

DOCUMENTS = [[*element["x"].tolist(), 0] for element in make_random_documents(6000, 9)]
TOKEN_SUM = sum(map(sum, DOCUMENTS))

# It runs in its own process, so that SIGBUS fails one test and not the whole run.
READ_SCRIPT = """
import pathlib, sys, grain, grain_packing as gp
from concurrent import futures
root, source_name, *failing = sys.argv[1:]
source = {
    "megatron": lambda: gp.MegatronDataSource(f"{root}/a", feature="x"),
    "offsets": lambda: gp.TokenDataSource(
        f"{root}/a.bin", dtype="u2", offsets=f"{root}/offsets.npy", feature="x"
    ),
    "arrow": lambda: gp.ArrowDataSource(f"{root}/a.arrow", "x"),
}[source_name]()
documents = grain.MapDataset.source(source).shuffle(0)
dataset = gp.ConcatThenSplitIterDataset(documents, length_struct={"x": 64})
if failing:
    from tests.io.test_mounts import evict_pages
    next(iter(dataset))
    name, flag = failing[0], pathlib.Path(failing[1])
    flag.touch()
    evict_pages(f"{root}/{name}")
    rows = iter(dataset)
    # A new thread has seen no cached read, so it samples the page cache first.
    with futures.ThreadPoolExecutor() as pool:
        error = pool.submit(next, rows).exception()
    print(isinstance(error, OSError) and name in str(error))
    flag.unlink()
else:
    rows = iter(dataset)
print(sum(int(row["x"].sum()) for row in rows))
"""


def evict_pages(path):
    """Drops a file from this process's page tables, and then from the page cache."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    with open("/proc/self/maps") as mappings:
        lines = [line for line in mappings if line.rstrip().endswith(path)]
    for line in lines:
        start, stop = (int(text, 16) for text in line.split()[0].split("-"))
        assert madvise(start, stop - start, 4) == 0  # MADV_DONTNEED
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def corpus_directory(tmp_path):
    directory = tmp_path / "corpus"
    directory.mkdir()
    megatron_files.write_shard(directory / "a", [[tokens] for tokens in DOCUMENTS])
    np.save(directory / "offsets.npy", np.cumsum([0, *map(len, DOCUMENTS)]))
    table = pa.table({"x": DOCUMENTS})
    feather.write_feather(table, directory / "a.arrow", "uncompressed")
    return directory


@contextlib.contextmanager
def mount_with_fuse(directory, *options):
    if not (os.access("/dev/fuse", os.W_OK) and ctypes.util.find_library("fuse3")):
        pytest.skip("needs /dev/fuse and libfuse 3")
    mount_point = directory.parent / "mount"
    mount_point.mkdir()
    command = [sys.executable, "-m", "tests.fuse_mount", directory, mount_point]
    with subprocess.Popen([*command, *options], cwd=ROOT) as server:
        try:
            while not os.path.ismount(mount_point):
                if server.poll() is not None:
                    pytest.skip("this user cannot mount FUSE file systems")
                time.sleep(0.01)
            yield mount_point
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("source_name", "file_name"),
    [
        ("megatron", "a.bin"),
        ("megatron", "a.idx"),
        ("offsets", "offsets.npy"),
        ("arrow", "a.arrow"),
    ],
)
def test_transient_read_error_raises_os_error_and_loses_no_token(
    source_name, file_name, corpus_directory
):
    flag_path = corpus_directory / f"{file_name}.fail"
    with mount_with_fuse(corpus_directory) as root:
        output = run_python("-c", READ_SCRIPT, root, source_name, file_name, flag_path)
    assert output.split() == ["True", str(TOKEN_SUM)]


@pytest.mark.parametrize("source_name", ["megatron", "offsets", "arrow"])
def test_reads_mount_that_rejects_shared_mappings(source_name, corpus_directory):
    with mount_with_fuse(corpus_directory, "direct_io") as root:
        assert run_python("-c", READ_SCRIPT, root, source_name) == f"{TOKEN_SUM}\n"


def open_with_old_mtime(path):
    """Returns the file as if it was opened before its mtime changed."""
    file, _ = local.LocalFile.open(str(path), 4096)
    # The kernel caches a mount's attributes, so a real change would show up late.
    file.modified_ns -= 1
    return pickle.loads(pickle.dumps(file))


def test_new_mtime_on_mount_is_accepted_only_with_same_head(corpus_directory, caplog):
    contents = (corpus_directory / "a.bin").read_bytes()
    with mount_with_fuse(corpus_directory, "direct_io") as root:
        touched, replaced = (open_with_old_mtime(root / "a.bin") for _ in range(2))
        assert touched.read(9000, 8).tobytes() == contents[9000:9008]
        assert "a.bin' has a new mtime" in caplog.text
        assert touched.modified_ns == (root / "a.bin").stat().st_mtime_ns
        (corpus_directory / "a.bin").write_bytes(contents[::-1])
        with pytest.raises(OSError, match=r"a\.bin' has changed"):
            replaced.read(9000, 8)


def test_write_beyond_head_is_rejected_on_local_disk(corpus_directory):
    file = open_with_old_mtime(corpus_directory / "a.bin")
    with open(file.name, "r+b") as stream:
        stream.seek(9000)
        stream.write(b"modified")
    with pytest.raises(OSError, match=r"a\.bin' has changed"):
        file.read(9000, 8)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps token files")
def test_reads_token_file_that_cannot_be_mapped(corpus_directory):
    error = OSError(errno.ENODEV, "No such device")
    with mock.patch.object(memory_map, "map_files", side_effect=error) as map_files:
        rows = gp.TokenRowsMapDataset(corpus_directory / "a.bin", length=8, dtype="u2")
        assert rows[0]["inputs"].tolist() == list(itertools.chain(*DOCUMENTS))[:8]
    assert map_files.call_count == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs process_vm_writev")
@pytest.mark.parametrize("size", [1, 9000])
def test_unreadable_page_is_reported_without_being_dereferenced(size, corpus_directory):
    path = corpus_directory / "a.bin"
    region = memory_map.MemoryRegion(memory_map.map_files([str(path)]).data)
    spans = Spans(None, np.full(600, 20_000), np.full(600, size))
    memory = memory_map.MemorySpans([region], spans)
    assert memory.load()
    os.truncate(path, 0)
    assert memory.is_cold()
    assert not memory.load()
    assert memory.copy() is None


def map_with_missing_tail(path, cached_size):
    """Returns a region of 8 MiB whose pages from `cached_size` on fail any probe."""
    path.write_bytes(bytes(2**23))
    region = memory_map.MemoryRegion(memory_map.map_files([str(path)]).data)
    os.truncate(path, cached_size)
    return region


@pytest.mark.skipif(sys.platform != "linux", reason="needs process_vm_writev")
def test_span_with_only_its_first_page_cached_is_cold(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_map._FAULT_COUNTER, "warm_check_count", 0)
    region = map_with_missing_tail(tmp_path / "a.bin", cached_size=mmap.PAGESIZE)
    span = Spans(None, np.array([0]), np.array([8 * mmap.PAGESIZE]))
    assert memory_map.MemorySpans([region], span).is_cold()


@pytest.mark.skipif(sys.platform != "linux", reason="needs process_vm_writev")
def test_threaded_copy_is_probed_after_many_cached_reads(tmp_path, monkeypatch):
    region = map_with_missing_tail(tmp_path / "a.bin", cached_size=0)
    memory_map._FAULT_COUNTER.check_for_new_faults()
    monkeypatch.setattr(memory_map._FAULT_COUNTER, "warm_check_count", 1000)
    spans = Spans(None, np.arange(128) * 2**16, np.full(128, 2**15))
    assert memory_map.MemorySpans([region], spans).is_cold()
