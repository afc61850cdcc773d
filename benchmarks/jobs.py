"""The pipeline from files to training batches, in this package and in each peer."""

import types

import grain
import numpy as np

import grain_packing as gp
from benchmarks import corpus, timing

BATCH_SIZE = 32
ROW_LENGTH = 2048
TOKENS_PER_BATCH = BATCH_SIZE * ROW_LENGTH
NEXT_TOKEN_TARGETS = gp.NextTokenTargets("tokens")


def make_row_options(row_length=ROW_LENGTH):
    return {
        "length_struct": {"inputs": row_length},
        "aligned_features": {"targets": "inputs"},
        "dtype_struct": {"inputs": np.int32, "targets": np.int32},
    }


def shuffle_source(source):
    return grain.MapDataset.source(source).shuffle(seed=0)


def pack_documents(documents, row_length=ROW_LENGTH, **options):
    """Returns a dataset of batches from `documents`, which have a "tokens" feature."""
    return pack_examples(documents.map(NEXT_TOKEN_TARGETS), row_length, **options)


def pack_examples(
    examples,
    row_length=ROW_LENGTH,
    packer_class=gp.ConcatThenSplitIterDataset,
    **options,
):
    """Returns a dataset of batches from `examples`, which have inputs and targets."""
    rows = packer_class(examples, **make_row_options(row_length), **options)
    return rows.batch(BATCH_SIZE)


def make_indexed_rows(prefix, packer_class=gp.ConcatThenSplitMapDataset, **options):
    """Returns one shuffled epoch of rows from the Megatron files at `prefix`."""
    documents = grain.MapDataset.source(gp.MegatronDataSource(prefix))
    examples = documents.map(NEXT_TOKEN_TARGETS)
    return packer_class(examples, num_epochs=1, **make_row_options(), **options)


def make_gpt_dataset(prefix, row_length=ROW_LENGTH, cache_directory=None):
    """Returns Megatron's rows at their fastest: no attention mask or position reset."""
    gpt = corpus.import_megatron_module("gpt_dataset")
    documents = corpus.import_megatron_module("indexed_dataset").IndexedDataset(prefix)
    tokenizer = types.SimpleNamespace(
        vocab_size=corpus.VOCABULARY_SIZE,
        eod=corpus.EOS_ID,
        pad=-1,
        unique_identifiers={},
    )
    config = gpt.GPTDatasetConfig(
        random_seed=0,
        sequence_length=row_length,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=cache_directory or prefix + "-cache",
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    indices = np.arange(len(documents), dtype=np.int32)
    return gpt.GPTDataset(documents, prefix, indices, None, gpt.Split.train, config)


def make_torch_loader(rows, worker_count=0):
    import torch

    # Collation is slower with more threads.
    torch.set_num_threads(1)
    return torch.utils.data.DataLoader(rows, BATCH_SIZE, num_workers=worker_count)


def make_gpt_loader(prefix, **options):
    return make_torch_loader(make_gpt_dataset(prefix, **options))


def run_trl(dataset):
    """Packs `dataset` and reads the batches. TRL makes no targets, IDs or positions."""
    from trl.data_utils import pack_dataset

    map_options = {"keep_in_memory": True, "load_from_cache_file": False}
    rows = pack_dataset(dataset, ROW_LENGTH, "wrapped", map_options)
    timing.consume(rows.with_format("numpy").iter(BATCH_SIZE))


def assert_every_token_once(batches, data):
    """Asserts that each token of `data` is a target once, or starts a document."""

    def count_tokens(tokens):
        return np.bincount(tokens, minlength=corpus.VOCABULARY_SIZE)

    actual_counts = count_tokens(data.tokens[data.offsets[:-1]])
    for batch in batches:
        actual_counts += count_tokens(batch["targets"][batch["inputs_segment_ids"] > 0])
    assert np.array_equal(actual_counts, count_tokens(data.tokens))
