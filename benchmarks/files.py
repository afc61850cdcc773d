"""Times the pipeline from token files to batches, against each format's peer."""

import grain
import numpy as np
from pyarrow import parquet

import grain_packing as gp
from benchmarks import corpus, jobs, timing
from benchmarks.workloads import run_benchmarks

TOKEN_COUNT = 40_000_000


def make_pipelines(data):
    """Returns a dataset of batches for each format of the corpus `data`, by title."""
    megatron = jobs.shuffle_source(gp.MegatronDataSource(data.megatron_prefix))
    flat = gp.TokenDataSource(data.flat_path, dtype=np.uint16, eos_id=corpus.EOS_ID)
    dataset = data.hugging_face_dataset
    parquet_documents = gp.ParquetIterDataset(data.parquet_path, "tokens", seed=0)
    return {
        "Megatron files": jobs.pack_documents(megatron),
        "flat tokens": jobs.pack_documents(jobs.shuffle_source(flat)),
        "Megatron files, bin packing": jobs.pack_documents(
            megatron, packer_class=gp.BinPackIterDataset, overlong="split"
        ),
        "Hugging Face dataset": jobs.pack_documents(jobs.shuffle_source(dataset)),
        "the same, not shuffled": jobs.pack_documents(grain.MapDataset.source(dataset)),
        "Parquet": jobs.pack_documents(parquet_documents),
    }


def decode_parquet(path):
    with parquet.ParquetFile(path) as file:
        for group_index in range(file.num_row_groups):
            file.read_row_group(group_index, ["tokens"])


def make_peer_jobs(data):
    """Returns a peer's name and job for each title in `make_pipelines(data)`."""
    gpt_job = timing.make_consume_job(jobs.make_gpt_loader(data.megatron_prefix))
    dataset = data.hugging_face_dataset
    shuffled_dataset = dataset.shuffle(seed=0, keep_in_memory=True)
    return {
        "Megatron files": ("`GPTDataset`", gpt_job),
        "flat tokens": ("`GPTDataset`", gpt_job),
        "Megatron files, bin packing": ("`GPTDataset`", gpt_job),
        "Hugging Face dataset": ("TRL", lambda: jobs.run_trl(shuffled_dataset)),
        "the same, not shuffled": ("TRL", lambda: jobs.run_trl(dataset)),
        "Parquet": ("only decoding", lambda: decode_parquet(data.parquet_path)),
    }


def measure_formats(workloads):
    lengths_by_name = workloads.sample_lengths("web", "short", token_count=TOKEN_COUNT)
    for name, lengths in lengths_by_name.items():
        timing.print_header(
            f"{name}: million tokens per second",
            ["From", "ours", "peer", "peer's rate", "ratio"],
        )
        with corpus.create_temporary_corpus(lengths) as data:
            peer_jobs = make_peer_jobs(data)
            for title, batches in make_pipelines(data).items():
                peer_name, peer_job = peer_jobs[title]
                jobs.assert_every_token_once(batches, data)
                seconds, peer_seconds = timing.time_jobs(
                    timing.make_consume_job(batches),
                    peer_job,
                )
                timing.print_row(
                    title,
                    timing.format_millions(lengths.sum() / seconds),
                    peer_name,
                    timing.format_millions(lengths.sum() / peer_seconds),
                    timing.format_speedup(seconds, peer_seconds),
                )


def pack_masked_documents(source):
    targets = gp.NextTokenTargets("tokens", loss_mask="loss_mask")
    options = jobs.make_row_options()
    options["aligned_features"] |= {"loss_mask": "inputs"}
    examples = jobs.shuffle_source(source).map(targets)
    return gp.ConcatThenSplitIterDataset(examples, **options).batch(jobs.BATCH_SIZE)


def measure_masks(workloads):
    timing.print_header(
        "From flat tokens: million tokens per second",
        ["Workload", "without `mask_paths`", "with", "slowdown"],
    )
    lengths_by_name = workloads.sample_lengths(
        "web", "short", "long", token_count=TOKEN_COUNT
    )
    for name, lengths in lengths_by_name.items():
        with corpus.create_temporary_corpus(lengths) as data:
            mask_path = data.directory / "mask.npy"
            (data.tokens % 2 == 1).tofile(mask_path)
            options = {"dtype": np.uint16, "eos_id": corpus.EOS_ID}
            plain = gp.TokenDataSource(data.flat_path, **options)
            masked = gp.TokenDataSource(data.flat_path, mask_paths=mask_path, **options)
            masked_batches = pack_masked_documents(masked)
            for batch in masked_batches:
                assert np.array_equal(batch["loss_mask"], batch["targets"] % 2)
            seconds = timing.time_datasets(
                jobs.pack_documents(jobs.shuffle_source(plain)), masked_batches
            )
            rates = [timing.format_millions(lengths.sum() / each) for each in seconds]
            timing.print_row(name, *rates, timing.format_ratio(seconds[1], seconds[0]))


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_formats,
        measure_masks,
        peers=["megatron-core", "torch", "trl", "datasets", "pyarrow"],
    )
