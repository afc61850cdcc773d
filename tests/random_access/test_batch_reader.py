"""Pages of long rows from local files are read and filled on temporary threads."""

import os
import shutil
import threading
from unittest import mock

import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.core import fill
from grain_packing._src.random_access import batch_reader
from grain_packing._src.random_access.token_rows import TokenRowReader
from tests.helpers import run_python

LONG_ROW_LENGTH = 4096
ROW_COUNT = 64
BATCH_SIZE = 4


@pytest.fixture
def token_path(tmp_path, monkeypatch):
    """A file of `ROW_COUNT` long rows, which are read in pages of two batches."""
    page_bytes = 2 * BATCH_SIZE * 16 * LONG_ROW_LENGTH
    monkeypatch.setattr(batch_reader, "_MAX_PAGE_BYTES", page_bytes)
    path = tmp_path / "tokens.bin"
    tokens = np.random.default_rng(0).integers(0, 300, ROW_COUNT * LONG_ROW_LENGTH)
    tokens.astype(np.uint32).tofile(path)
    return path


def open_rows(path, length=LONG_ROW_LENGTH):
    return gp.TokenRowsMapDataset(path, length=length, dtype="u4", eos_id=0, seed=0)


def assert_batches_equal_rows(batches, rows):
    for key in rows[0]:
        actual = np.concatenate([batch[key] for batch in batches])
        assert np.array_equal(actual, [row[key] for row in rows])


@pytest.mark.parametrize(
    ("length", "remote_count", "is_threaded"),
    [(LONG_ROW_LENGTH, 0, True), (1024, 0, False), (LONG_ROW_LENGTH, 1, False)],
)
def test_only_long_local_rows_are_filled_on_threads(
    token_path, server, length, remote_count, is_threaded
):
    paths = [token_path, *[f"{server.url}/{token_path.name}"] * remote_count]
    corpora = {str(k): open_rows(path, length) for k, path in enumerate(paths)}
    rows = gp.MixtureMapDataset(corpora, [(ROW_COUNT, dict.fromkeys(corpora, 1))])
    iterator = iter(gp.GlobalBatchIterDataset(rows, BATCH_SIZE))
    batches = [next(iterator)]
    thread_ids = []
    fill_rows = fill.fill_rows

    def record_thread(*arguments):
        thread_ids.append(threading.get_ident())
        return fill_rows(*arguments)

    with mock.patch.object(fill, "fill_rows", record_thread):
        batches += iterator
    assert {ident != threading.get_ident() for ident in thread_ids} == {is_threaded}
    assert_batches_equal_rows(batches, rows)


def test_local_files_are_read_one_page_ahead(token_path):
    iterator = iter(gp.GlobalBatchIterDataset(open_rows(token_path, 1024), BATCH_SIZE))
    locate_rows = TokenRowReader.locate_rows
    with mock.patch.object(
        TokenRowReader, "locate_rows", autospec=True, side_effect=locate_rows
    ) as locate_mock:
        next(iterator), next(iterator)
    row_counts = [len(call.args[1]) for call in locate_mock.call_args_list]
    assert row_counts == [BATCH_SIZE, 8 * BATCH_SIZE, 8 * BATCH_SIZE]


def test_outage_on_a_thread_loses_no_row(token_path, tmp_path):
    rows = open_rows(token_path)
    iterator = iter(gp.GlobalBatchIterDataset(rows, BATCH_SIZE))
    batches = [next(iterator), next(iterator)]
    moved_path = shutil.move(token_path, tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=token_path.name):
        batches.extend(iterator)
    assert iterator.get_state()["next_row"] == len(batches) * BATCH_SIZE
    os.rename(moved_path, token_path)
    assert_batches_equal_rows([*batches, *iterator], rows)


def test_process_exits_while_a_page_is_filled(token_path):
    script = f"""
import grain_packing as gp
rows = gp.TokenRowsMapDataset(
    {str(token_path)!r}, length=4096, dtype="u4", eos_id=0, num_epochs=10**4
)
iterator = iter(gp.GlobalBatchIterDataset(rows, 512))
print([len(next(iterator)["inputs"]) for _ in range(3)])
"""
    assert run_python("-c", script).strip() == "[512, 512, 512]"
