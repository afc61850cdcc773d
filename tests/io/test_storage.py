"""The I/O layer: object storage, faults, modified files and uncached disk reads."""

import datetime
import itertools
import json
import os
import pickle
import sys
import time
import traceback
import tracemalloc
from unittest import mock

import datasets
import grain
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import grain_packing as gp
from grain_packing._src.io import (
    clients,
    credentials,
    event_loop,
    files,
    local,
    memory_map,
)
from tests import megatron_files
from tests.helpers import (
    NO_THREADS,
    concat_split,
    get_tokens,
    make_map_dataset,
    make_random_documents,
    pack_in_four_bins,
    read_rows_and_states,
    restore_iterator,
    run_python,
    to_comparable,
)

DOCUMENTS = [
    [*document["x"].tolist(), 0] for document in make_random_documents(700, 30)
]
TOKENS = np.uint16(list(itertools.chain(*DOCUMENTS)))
BACKOFF = datetime.timedelta(milliseconds=1)
FAST_RETRY_OPTIONS = {
    "retry_config": {
        "max_retries": 3,
        "backoff": {"init_backoff": BACKOFF, "max_backoff": 3 * BACKOFF, "base": 2},
    }
}


@pytest.fixture
def corpus_directory(tmp_path):
    corpus_directory = tmp_path / "corpus"
    corpus_directory.mkdir()
    megatron_files.write_shard(
        corpus_directory / "a", [[document] for document in DOCUMENTS]
    )
    np.save(corpus_directory / "offsets.npy", np.cumsum([0, *map(len, DOCUMENTS)]))
    parquet.write_table(
        pa.table({"x": DOCUMENTS}), corpus_directory / "a.parquet", row_group_size=50
    )
    return corpus_directory


def open_megatron(root, **options):
    return gp.MegatronDataSource(f"{root}/a", feature="x", **options)


def open_eos_tokens(root, **options):
    return gp.TokenDataSource(
        f"{root}/a.bin", dtype="u2", eos_id=0, feature="x", **options
    )


def open_offset_tokens(root, **options):
    offsets = f"{root}/offsets.npy"
    return gp.TokenDataSource(
        f"{root}/a.bin", dtype="u2", offsets=offsets, feature="x", **options
    )


def pack_shuffled(data, length=256):
    return concat_split(make_map_dataset(data).shuffle(0), length)


@pytest.fixture(params=["http", "gs", "s3"])
def remote_corpus(request, corpus_directory, server):
    """The URL of `corpus_directory` and its `storage_options`."""
    if request.param == "http":
        return f"{server.url}/corpus", {}
    if request.param == "gs":
        return "gs://corpus", {"base_url": server.url, "bearer_token": "dummy-token"}
    client, options = request.getfixturevalue("s3")
    for path in corpus_directory.iterdir():
        client.upload_file(str(path), "corpus", f"same/{path.name}")
    return "s3://corpus/same", options


@pytest.mark.parametrize(
    "open_source", [open_megatron, open_eos_tokens, open_offset_tokens]
)
def test_remote_rows_states_and_fingerprints_match_local(
    open_source, corpus_directory, remote_corpus
):
    url, options = remote_corpus
    results = []
    for data in (
        open_source(corpus_directory),
        pickle.loads(pickle.dumps(open_source(url, storage_options=options))),
    ):
        assert data[3]["x"].tolist() == DOCUMENTS[3]
        dataset = make_map_dataset(data).shuffle(0)[:25]
        results.append(
            [
                read_rows_and_states(pack(dataset, 64))
                for pack in (concat_split, pack_in_four_bins)
            ]
        )
        for cls in gp.ConcatThenSplitMapDataset, gp.BinPackMapDataset:
            rows = cls(dataset, length_struct={"x": 64}, num_epochs=1)
            results[-1] += [rows.fingerprint, to_comparable(rows.batch(4))]
    assert results[0] == results[1]


def test_remote_parquet_matches_local(corpus_directory, remote_corpus):
    url, options = remote_corpus
    results = [
        read_rows_and_states(
            concat_split(
                gp.ParquetIterDataset(path, "x", seed=1, storage_options=options), 999
            )
        )
        for path in (corpus_directory / "a.parquet", f"{url}/a.parquet")
    ]
    assert results[0] == results[1]


def test_workers_resume_local_checkpoint_from_remote_files(corpus_directory, server):
    def make_batches(root):
        options = grain.MultiprocessingOptions(num_workers=2)
        return pack_shuffled(open_megatron(root)).batch(2).mp_prefetch(options)

    original = iter(make_batches(corpus_directory))
    next(original)
    resumed = restore_iterator(
        make_batches(f"{server.url}/corpus"), original.get_state()
    )
    assert to_comparable(resumed) == to_comparable(original)


def test_mixes_local_and_remote_shards(corpus_directory, server):
    data = gp.MegatronDataSource(
        [corpus_directory / "a", f"{server.url}/corpus/a"], feature="x"
    )
    assert to_comparable(pack_shuffled(data)) == to_comparable(
        pack_shuffled([{"x": np.uint16(document)} for document in DOCUMENTS * 2])
    )


def test_caches_index_once_per_version_and_never_caches_tokens(
    corpus_directory, server
):
    url, index_size = (
        f"{server.url}/corpus",
        (corpus_directory / "a.idx").stat().st_size,
    )
    list(pack_shuffled(pickle.loads(pickle.dumps(open_megatron(url)))))
    open_megatron(url)
    assert server.count_bytes_read(".idx") == index_size + 2 * files.HEAD_BYTES
    cache_directory = corpus_directory.parent / ".cache" / "grain_packing"
    assert sum(path.stat().st_size for path in cache_directory.iterdir()) == index_size
    megatron_files.write_shard(corpus_directory / "a", [[[1, 2]]])
    assert open_megatron(url)[-1]["x"].tolist() == [1, 2]


def test_separator_scan_uses_large_range_requests(tmp_path, server):
    np.tile(TOKENS, 500).tofile(tmp_path / "a.bin")
    assert len(open_eos_tokens(server.url)) == 500 * len(DOCUMENTS)
    assert len(server.requests) < 9


@pytest.mark.parametrize("transforms", [[], [dict]])
def test_remote_reads_are_concurrent(corpus_directory, server, transforms):
    dataset = make_map_dataset(open_megatron(f"{server.url}/corpus")).shuffle(0)
    for transform in transforms:
        dataset = dataset.map(transform)
    server.latency = 0.1
    assert sorted(get_tokens(concat_split(dataset, 99))) == sorted(TOKENS)
    assert server.max_in_flight > 64


def test_stream_prefetches_bounded_number_of_reads(tmp_path, server):
    np.tile(TOKENS, 30).tofile(tmp_path / "a.bin")
    iterator = iter(pack_shuffled(open_eos_tokens(server.url), 8))
    server.requests.clear()
    next(iterator)
    deadline = time.monotonic() + 60
    while len(server.requests) < 500 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert 500 <= len(server.requests) <= 3072


def test_random_access_prefetches_next_batches(tmp_path, server):
    np.tile(TOKENS, 30).tofile(tmp_path / "a.bin")
    rows = gp.TokenRowsMapDataset(f"{server.url}/a.bin", length=8, dtype="u2", seed=0)
    batches = rows.batch(32)
    server.requests.clear()
    batches[0], batches[1]
    # Rows are read in groups of 128, so 256 requests include one prefetched group.
    deadline = time.monotonic() + 20
    while len(server.requests) < 256 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(server.requests) == 256


def test_random_access_row_fetches_only_its_byte_range(tmp_path, server):
    megatron_files.write_shard(tmp_path / "a", [[np.arange(60_000)]])
    examples = make_map_dataset(open_megatron(server.url)).map(
        gp.NextTokenTargets("x", eos_id=0)
    )
    rows = gp.ConcatThenSplitMapDataset(
        examples, length_struct={"inputs": 99, "targets": 99}
    )
    rows[0]
    server.requests.clear()
    assert rows[500]["targets"][-1] == 501 * 99
    assert server.count_bytes_read(".bin") == 2 * 100


@pytest.mark.parametrize("is_remote", [False, True])
def test_whole_file_document_uses_bounded_memory(is_remote, tmp_path, server):
    with open(tmp_path / "a.bin", "wb") as file:
        file.write(np.arange(1, 99, dtype="u4").tobytes())
        file.truncate(2**32)
    path = f"{server.url if is_remote else tmp_path}/a.bin"
    data = gp.TokenDataSource(path, dtype="u4", feature="x")
    rows = concat_split(make_map_dataset(data), 4, dtype_struct={"x": np.int32})
    tracemalloc.start()
    try:
        iterator = iter(rows)
        assert next(iterator)["x"].tolist() == [1, 2, 3, 4]
        assert next(restore_iterator(rows, iterator.get_state()))["x"].tolist() == [
            5,
            6,
            7,
            8,
        ]
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("fault", [429, 500, 503, "truncate", "hang"])
def test_transient_fault_leaves_rows_unchanged(fault, corpus_directory, server):
    options = {"client_options": {"timeout": "2s"}}
    data = open_megatron(f"{server.url}/corpus", storage_options=options)
    faults = iter([None] * 20 + [fault, None] * 20)
    server.fault = lambda path: next(faults, None)
    assert to_comparable(pack_shuffled(data)) == to_comparable(
        pack_shuffled(open_megatron(corpus_directory))
    )


def pack_transformed(data, *transforms):
    dataset = make_map_dataset(data).shuffle(0)
    for transform in transforms:
        dataset = transform(dataset)
    return concat_split(dataset, 256)


PIPELINES = {
    "columnar": lambda root, options: pack_shuffled(open_megatron(root, **options)),
    "map": lambda root, options: pack_transformed(
        open_megatron(root, **options), lambda d: d.map(dict)
    ),
    "mix": lambda root, options: pack_transformed(
        open_megatron(root, **options),
        lambda d: grain.IterDataset.mix([d.to_iter_dataset(NO_THREADS)]),
    ),
    "Grain iterator": lambda root, options: pack_transformed(
        open_megatron(root, **options),
        lambda d: d[:99].to_iter_dataset(NO_THREADS, allow_nones=True),
    ),
    "Parquet": lambda root, options: concat_split(
        gp.ParquetIterDataset(f"{root}/a.parquet", "x", **options), 256
    ),
    "global batches": lambda root, options: gp.GlobalBatchIterDataset(
        gp.TokenRowsMapDataset(
            f"{root}/a.bin", length=8, dtype="u2", seed=0, **options
        ),
        64,
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize(
    ("status", "error_type"),
    [(503, OSError), (403, PermissionError), (404, FileNotFoundError)],
)
def test_persistent_fault_raises_and_skips_no_rows(
    name, status, error_type, corpus_directory, server
):
    iterator = iter(
        PIPELINES[name](f"{server.url}/corpus", {"storage_options": FAST_RETRY_OPTIONS})
    )
    rows = []
    request_counter = itertools.count()
    server.fault = lambda path: (
        status if next(request_counter) > (1 if name == "Parquet" else 70) else None
    )
    for _ in range(4):
        with pytest.raises(
            error_type, match=rf"corpus/a\.(bin|parquet)'(.|\n)*{status}"
        ):
            rows.extend(iterator)
    server.fault = lambda path: None
    assert to_comparable([*rows, *iterator]) == to_comparable(
        PIPELINES[name](corpus_directory, {})
    )


def open_arrow(root):
    if not os.path.exists(f"{root}/a.arrow"):
        feather.write_feather(
            pa.table({"x": DOCUMENTS}), f"{root}/a.arrow", "uncompressed"
        )
    return gp.ArrowDataSource(f"{root}/a.arrow", "x")


def replace_file(path):
    replacement = path.with_name("other")
    replacement.write_bytes(path.read_bytes()[::-1])
    os.utime(replacement, (9, 9))
    replacement.replace(path)


@pytest.mark.parametrize(
    "modify_file", [replace_file, lambda path: os.truncate(path, 8)]
)
@pytest.mark.parametrize(
    ("open_source", "name", "is_remote"),
    [
        *itertools.product([open_megatron, open_eos_tokens], ["a.bin"], [False, True]),
        (open_megatron, "a.idx", False),
        (open_offset_tokens, "offsets.npy", False),
        (open_arrow, "a.arrow", False),
    ],
)
def test_rejects_modified_file(
    modify_file, open_source, name, is_remote, corpus_directory, server
):
    data = open_source(f"{server.url}/corpus" if is_remote else corpus_directory)
    pickled = pickle.dumps(data)
    iterator = iter(concat_split(make_map_dataset(data).shuffle(0).repeat(), 8))
    next(iterator)
    modify_file(corpus_directory / name)
    for read_data in (
        lambda: list(itertools.islice(iterator, 10**5)),
        lambda: data[600],
        lambda: next(iter(pack_shuffled(pickle.loads(pickled)))),
    ):
        with pytest.raises(OSError, match=rf"{name}' has changed"):
            read_data()


@pytest.mark.parametrize("is_remote", [False, True])
def test_rejects_modified_parquet_file(is_remote, corpus_directory, server):
    root = f"{server.url}/corpus" if is_remote else corpus_directory
    rows = gp.ParquetIterDataset(f"{root}/a.parquet", "x")
    server.has_etags = False
    parquet.write_table(
        pa.table({"x": DOCUMENTS[::-1]}),
        corpus_directory / "a.parquet",
        row_group_size=50,
    )
    with pytest.raises(OSError, match=r"a\.parquet' has changed"):
        list(rows)


def test_truncation_between_check_and_copy_raises_os_error(corpus_directory):
    (file,), _ = files.open_files([str(corpus_directory / "a.bin")], {})
    pending = files.submit_read(
        [file], files.Spans(None, np.array([9000]), np.array([99]))
    )
    os.truncate(file.name, 0)
    with pytest.raises(OSError, match=r"a\.bin' has changed"):
        pending.result()


def test_secrets_are_redacted_from_all_output(corpus_directory, server, caplog):
    secret, outputs = "S3CRET-signature", []
    make_signed_url = f"{server.url}/corpus/{{}}?X-Signature={secret}".format
    credential_options = {
        "endpoint": server.url,
        "access_key_id": "dummy",
        "secret_access_key": secret,
    }
    url_with_credentials = (
        f"s3://dummy:{secret}@corpus/a.parquet?endpoint_override={server.url}"
    )
    factories = [
        lambda: gp.MegatronDataSource(
            [make_signed_url("a.bin"), make_signed_url("a.idx")], feature="x"
        ),
        lambda: gp.TokenDataSource(
            make_signed_url("a.bin"),
            dtype="u2",
            offsets=make_signed_url("offsets.npy"),
            feature="x",
        ),
        lambda: gp.MegatronDataSource(
            "s3://corpus/a.bin", feature="x", storage_options=credential_options
        ),
        lambda: gp.ParquetIterDataset(make_signed_url("a.parquet"), "x"),
        lambda: gp.ParquetIterDataset(url_with_credentials, "x"),
    ]
    for factory in factories:
        server.fault = lambda path: None
        data = factory()
        parent = data if isinstance(data, grain.IterDataset) else make_map_dataset(data)
        rows, states = read_rows_and_states(concat_split(parent, 9999))
        assert len(rows) == 2
        outputs += [
            repr(data),
            str(data),
            repr(getattr(data, "paths", "")),
            json.dumps(states),
        ]
        server.fault = lambda path: 403
        for failing_call in factory, lambda p=parent: list(concat_split(p, 8)):
            with pytest.raises(PermissionError) as exc_info:
                failing_call()
            outputs += traceback.format_exception(exc_info.value)
    outputs += [caplog.text, *map(str, corpus_directory.parent.rglob("*"))]
    assert [text for text in outputs if secret in text] == []


def test_reads_aws_credentials_from_profile_file(
    corpus_directory, s3, tmp_path, monkeypatch
):
    client, options = s3
    client.upload_file(str(corpus_directory / "a.bin"), "corpus", "profile/a.bin")
    profile = "[work]\naws_access_key_id=dummy\naws_secret_access_key=dummy\n"
    (tmp_path / "credentials").write_text(profile)
    for key in [key for key in os.environ if key.startswith("AWS_")]:
        monkeypatch.delenv(key)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # If the profile is ignored, the client queries the mock server instead of a real
    # metadata service.
    endpoints = dict.fromkeys(["endpoint", "metadata_endpoint"], options["endpoint"])
    with mock.patch.object(
        credentials, "AwsCredentialProvider", wraps=credentials.AwsCredentialProvider
    ) as credentials_mock:
        assert len(
            open_eos_tokens("s3://corpus/profile", storage_options=endpoints)
        ) == len(DOCUMENTS)
    assert credentials_mock.call_count == 1


@pytest.mark.parametrize("module_name", ["obstore", "uvloop"])
def test_url_without_remote_extra_raises_import_error(server, module_name, monkeypatch):
    clients.import_remote_extra.cache_clear()
    monkeypatch.setattr(event_loop, "_PROCESS_STATE", event_loop._ProcessState())
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(ImportError, match=f"{module_name}, from the `remote` extra"):
        open_eos_tokens(f"{server.url}/a.bin")


def test_empty_remote_file_has_no_documents(corpus_directory, server):
    (corpus_directory / "empty.bin").touch()
    urls = [f"{server.url}/corpus/{name}.bin" for name in ("empty", "a")]
    assert len(gp.TokenDataSource(urls, dtype="u2", eos_id=0)) == len(DOCUMENTS)


needs_fadvise = pytest.mark.skipif(
    not hasattr(os, "posix_fadvise"), reason="needs Linux"
)


@needs_fadvise
def test_uncached_spans_are_fadvised_before_first_read(corpus_directory):
    data, calls = open_megatron(corpus_directory), mock.Mock()
    expected = to_comparable(pack_shuffled(data))
    with (
        mock.patch.object(memory_map.MemorySpans, "is_cold", return_value=True),
        mock.patch.object(os, "posix_fadvise", wraps=os.posix_fadvise) as fadvise_mock,
        mock.patch.object(os, "preadv", wraps=os.preadv) as preadv_mock,
    ):
        calls.attach_mock(fadvise_mock, "hint")
        calls.attach_mock(preadv_mock, "read")
        assert to_comparable(pack_shuffled(data)) == expected
    assert [name for name, _, _ in calls.mock_calls].index("read") > 500


@needs_fadvise
def test_cold_file_is_probed_in_a_small_share_of_the_time(corpus_directory):
    rows = gp.TokenRowsMapDataset(corpus_directory / "a.bin", length=8, dtype="u2")
    expected = rows[0]["inputs"].tolist()
    clock = mock.Mock()
    clock.monotonic.return_value = start_time = time.monotonic() + 3600

    def probe_for_one_second():
        clock.monotonic.return_value += 1
        return True

    with (
        mock.patch.object(local, "time", clock),
        mock.patch.object(
            memory_map.MemorySpans, "is_cold", side_effect=probe_for_one_second
        ) as is_cold_mock,
    ):
        while clock.monotonic() < start_time + 100:
            assert rows[0]["inputs"].tolist() == expected
            clock.monotonic.return_value += 1
    assert is_cold_mock.call_count == 2


def test_uncached_hf_dataset_is_madvised(tmp_path):
    datasets.Dataset.from_dict({"x": DOCUMENTS}).save_to_disk(tmp_path / "saved")
    table = datasets.load_from_disk(tmp_path / "saved")
    expected = to_comparable(pack_shuffled(table))
    with (
        mock.patch.object(memory_map.MemorySpans, "is_cold", return_value=True),
        mock.patch.object(
            memory_map._load_libc(), "madvise", wraps=memory_map._load_libc().madvise
        ) as madvise_mock,
    ):
        assert to_comparable(pack_shuffled(table)) == expected
    assert sum(size for (_, size, _), _ in madvise_mock.call_args_list) >= 4 * len(
        TOKENS
    )


def test_rows_are_identical_without_fadvise_and_kernel_copy(
    corpus_directory, monkeypatch
):
    expected = to_comparable(pack_shuffled(open_megatron(corpus_directory)))
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    monkeypatch.setattr(memory_map, "can_copy_with_kernel", lambda: False)
    assert to_comparable(pack_shuffled(open_megatron(corpus_directory))) == expected


MANY_SHARDS_SCRIPT = """
import pathlib, resource, sys, grain, pyarrow as pa, grain_packing as gp
from grain_packing._src.io import memory_map
from tests import megatron_files
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
memory_map.MAX_MAPPINGS = 100
for n in range(1500):
    megatron_files.write_shard(f"{sys.argv[1]}/{n}", [[[n]], [[1, 1]]])
    table = pa.table({"tokens": [[n], [1, 1]]})
    with pa.ipc.new_stream(f"{sys.argv[1]}/{n}.arrow", table.schema) as writer:
        writer.write(table)
sources = [
    gp.MegatronDataSource(sys.argv[1]),
    gp.TokenDataSource(sys.argv[1], dtype="uint16"),
    gp.ArrowDataSource(sys.argv[1], "tokens"),
]
for data in sources:
    shuffled = grain.MapDataset.source(data).shuffle(0)
    rows = gp.ConcatThenSplitIterDataset(shuffled, length_struct={"tokens": 99})
    print(sum(int(row["tokens"].sum()) for row in rows))
maps = pathlib.Path("/proc/self/maps")
print(maps.read_text().count(sys.argv[1]) if maps.exists() else 0)
"""


def test_many_shards_use_bounded_descriptors_and_memory_maps(tmp_path):
    *token_sums, map_count = map(
        int, run_python("-c", MANY_SHARDS_SCRIPT, tmp_path).split()
    )
    assert token_sums == [sum(range(1500)) + 3000] * 3
    assert map_count <= 110
