"""Faults, replicas, listings and resource limits, against loopback servers."""

import gc
import itertools
import os
import pickle
import socket
import time
from concurrent import futures
from unittest import mock

import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.io import clients, remote, scheduler
from grain_packing._src.io.urls import Url
from tests.helpers import run_python

TOKENS = np.arange(9000, dtype="u2")
FAST_BACKOFF = {"backoff": {"init_backoff": 0.001, "max_backoff": 0.001}}


@pytest.fixture
def token_path(tmp_path):
    TOKENS.tofile(tmp_path / "a.bin")
    os.utime(tmp_path / "a.bin", (1000, 1000))
    return tmp_path / "a.bin"


def open_file(url, **options):
    ((file, _),) = remote.open_files([Url.parse(url, options)], 4096)
    return file


def read_token(file, index=5000):
    return file.read(2 * index, 2).view("u2").item()


def inject_faults(server, faults):
    remaining_faults = iter(faults)
    server.fault = lambda path: next(remaining_faults, None)


@pytest.mark.parametrize("fault", [408, 429, 500, 503, "truncate"])
def test_retries_beyond_ten_attempts_with_redacted_warning(
    fault, token_path, server, caplog
):
    server.has_etags = False
    file = open_file(f"{server.url}/a.bin?sig=S3CRET-1", retry_config=FAST_BACKOFF)
    inject_faults(server, [fault] * 30)
    assert read_token(file) == 5000
    assert caplog.text.count("Retrying for up to") == 1
    assert "a.bin' cannot be read" in caplog.text
    assert "S3CRET" not in caplog.text


def test_outage_at_construction_is_survived(token_path, server):
    inject_faults(server, [503] * 30)
    assert open_file(f"{server.url}/a.bin", retry_config=FAST_BACKOFF).size == 18000


def test_retry_timeout_raises_storage_error(token_path, server):
    file = open_file(f"{server.url}/a.bin", retry_config={"retry_timeout": 0.05})
    server.fault = lambda path: 503
    with pytest.raises(OSError, match=r"a\.bin' cannot be read.* 503"):
        read_token(file)
    server.fault = lambda path: None
    assert read_token(file) == 5000


@pytest.mark.parametrize("status", [301, 400, 401, 403, 404])
def test_permanent_error_is_not_retried(status, token_path, server):
    server.fault = mock.Mock(return_value=status)
    with pytest.raises(OSError, match=r"a\.bin"):
        open_file(f"{server.url}/a.bin")
    assert server.fault.call_count == 1


def test_unreachable_host_fails_at_construction(server, monkeypatch):
    monkeypatch.setattr(scheduler, "_UNREACHABLE_TIMEOUT_SECONDS", 0.05)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"a\.bin' cannot be read"):
            open_file("http://{}:{}/a.bin".format(*unused_socket.getsockname()))


def test_server_without_range_support_is_rejected_for_long_file(server):
    server.fault = lambda path: (200, {}, bytes(int(path[1:])))
    assert open_file(f"{server.url}/99").size == 99
    with pytest.raises(OSError, match="does not support range requests"):
        open_file(f"{server.url}/5000")


def test_stalled_connection_is_hedged(token_path, server):
    # Without retries, only a hedge can succeed.
    file = open_file(f"{server.url}/a.bin", retry_config={"max_retries": 0})
    inject_faults(server, ["hang"])
    with mock.patch.object(scheduler, "_MAX_CONCURRENT_ATTEMPTS", 2):
        assert read_token(file) == 5000


def serve_replicas(server, path, replicas):
    """Serves each request from the next `(tokens, mtime)` of `replicas`."""

    def switch_replica(_):
        tokens, mtime = next(replicas)
        tokens.tofile(path)
        os.utime(path, (mtime, mtime))

    server.fault = switch_replica


@pytest.mark.parametrize("has_etags", [False, True])
def test_reads_replicas_with_different_versions(has_etags, token_path, server):
    server.has_etags = has_etags
    file = open_file(f"{server.url}/a.bin")
    replicas = itertools.cycle([(TOKENS, 2000), (TOKENS, 1000)])
    serve_replicas(server, token_path, replicas)
    for copy in pickle.loads(pickle.dumps(file)), file:
        assert [read_token(copy, index) for index in range(9)] == [*range(9)]
    server.requests.clear()
    assert [read_token(file), read_token(file)] == [5000, 5000]
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("tokens", "is_written_later"),
    [
        (TOKENS[::-1], False),
        (TOKENS[:-1], False),
        (np.minimum(TOKENS, 4000), True),
    ],
    ids=["head", "size", "beyond the head"],
)
def test_rejects_replica_that_differs(tokens, is_written_later, token_path, server):
    file = open_file(f"{server.url}/a.bin")
    mtime = time.time() + 60 if is_written_later else 2000
    replicas = itertools.cycle([(tokens, mtime), (TOKENS, 1000)])
    serve_replicas(server, token_path, replicas)
    with pytest.raises(OSError, match=r"a\.bin' has changed"):
        read_token(file)


def test_data_of_unverified_replica_is_read_again(token_path, server):
    file = open_file(f"{server.url}/a.bin")
    replicas = itertools.chain([(TOKENS[::-1], 2000)], itertools.repeat((TOKENS, 1000)))
    serve_replicas(server, token_path, replicas)
    assert read_token(file) == 5000


def put_objects(s3_client, prefix, contents_by_name):
    for name, contents in contents_by_name.items():
        s3_client.put_object(Bucket="corpus", Key=f"{prefix}/{name}", Body=contents)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("unrelated_names", [[], ["_logs//run.txt"]])
def test_listing_omits_directory_markers(scheme, unrelated_names, s3):
    client, options = s3
    if scheme == "gs":
        client.put_bucket_acl(Bucket="corpus", ACL="public-read")
        options = {"base_url": options["endpoint"], "skip_signature": True}
    prefix = f"{scheme}-markers-{len(unrelated_names)}"
    files = {"a.bin": b"\1\0", "empty.bin": b"", "sub/b.bin": b"\2\0"}
    markers = ["", "sub/", "sub_$folder$", "unused/", "unused.bin/"]
    put_objects(client, prefix, files | dict.fromkeys(markers + unrelated_names, b""))
    keys = remote.list_keys(Url.parse(f"{scheme}://corpus/{prefix}", options))
    assert sorted(keys) == [f"{prefix}/{n}" for n in sorted([*files, *unrelated_names])]
    if scheme == "s3":
        for pattern in "", "/", "/*", "/**":
            url = f"s3://corpus/{prefix}{pattern}"
            if unrelated_names and "*" in pattern:
                url += ".bin" if pattern == "/*" else "/*.bin"
            source = gp.TokenDataSource(url, dtype="u2", storage_options=options)
            assert source[0]["tokens"].tolist() == [1]


def test_data_file_with_empty_key_segment_is_not_skipped(s3):
    client, options = s3
    put_objects(client, "slashes", {"a.bin": b"\1\0", "sub//b.bin": b"\2\0"})
    with pytest.raises(ValueError, match=r"slashes/sub//b\.bin.*Rename"):
        gp.TokenDataSource("s3://corpus/slashes", dtype="u2", storage_options=options)


def test_each_signed_url_creates_one_client(token_path, server):
    urls = [Url.parse(f"{server.url}/a.bin?sig={index}", {}) for index in range(140)]
    create_store = clients.Client._create_store
    with mock.patch.object(
        clients.Client, "_create_store", autospec=True, side_effect=create_store
    ) as create_mock:
        files = [file for file, _ in remote.open_files(urls, 4096)]
        assert [read_token(file) for file in files] == [5000] * 140
    assert create_mock.call_count == 140
    assert len({file.client.endpoint for file in files}) == 1


def test_client_is_released_with_its_files(token_path, server):
    for index in range(5):
        open_file(f"{server.url}/a.bin?sig={index}")
    # The event loop may still hold the last job.
    gc.collect()
    assert len(clients._REGISTRY._clients) <= 2


DESCRIPTOR_SCRIPT = """
import resource, sys, numpy as np
from grain_packing._src.io import files
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
options = {"base_url": sys.argv[1], "bearer_token": "dummy-token"}
spans = files.Spans(None, np.arange(0, 1600, 4), np.full(400, 2))
opened = []
for bucket in range(4):
    opened += files.open_files([f"gs://{bucket}/a.bin"], options)[0]
    for file in opened:
        assert files.submit_read([file], spans).result().view("u2")[-1] == 798
        trainer_files = [open(sys.executable) for _ in range(32)]
        del trainer_files
print("done")
"""


def test_buckets_share_one_budget_of_descriptors(tmp_path, server):
    for bucket in range(4):
        (tmp_path / str(bucket)).mkdir()
        TOKENS.tofile(tmp_path / str(bucket) / "a.bin")
    server.latency = 0.01
    assert run_python("-c", DESCRIPTOR_SCRIPT, server.url) == "done\n"


def test_corpora_open_concurrently_on_thread_pool(tmp_path, server):
    for index in range(16):
        (TOKENS + index).tofile(tmp_path / f"{index}.bin")
    waiting_paths = set()

    def fail_until_all_are_requested(path):
        waiting_paths.add(path)
        return 500 if len(waiting_paths) < 16 else None

    def open_corpus(index):
        url = f"{server.url}/{index}.bin"
        options = {"retry_config": {"retry_timeout": 60}}
        return gp.TokenRowsMapDataset(
            url, length=8, dtype="u2", storage_options=options
        )

    server.fault = fail_until_all_are_requested
    with futures.ThreadPoolExecutor(16) as pool:
        corpora = list(pool.map(open_corpus, range(16)))
    assert [corpus[0]["inputs"][0] for corpus in corpora] == [*range(16)]
    assert len(clients._REGISTRY._clients) == 1
