"""Times what checkpoints and resharding cost a stream."""

import grain
import numpy as np

import grain_packing as gp
from benchmarks import corpus, jobs, timing
from benchmarks.workloads import run_benchmarks

TOKEN_COUNT = 20_000_000


def open_flat_source(data):
    return gp.TokenDataSource(data.flat_path, dtype=np.uint16, eos_id=corpus.EOS_ID)


def measure_fixed_shards(workloads):
    timing.print_header(
        "A packer for each of four shards, over one packer", ["Workload", "slowdown"]
    )
    lengths_by_name = workloads.sample_lengths("web", "short", token_count=TOKEN_COUNT)
    for name, lengths in lengths_by_name.items():
        with corpus.create_temporary_corpus(lengths) as data:
            documents = jobs.shuffle_source(open_flat_source(data))
            examples = documents.map(jobs.NEXT_TOKEN_TARGETS)
            packers = [
                gp.ConcatThenSplitIterDataset(examples[k::4], **jobs.make_row_options())
                for k in range(4)
            ]
            # `ElasticIterator` iterates over this same pipeline.
            rows = grain.experimental.InterleaveIterDataset(packers, cycle_length=4)
            seconds = timing.time_datasets(
                rows.batch(jobs.BATCH_SIZE),
                jobs.pack_documents(documents),
                round_count=3,
            )
            timing.print_row(name, timing.format_ratio(*seconds))


def make_save_job(packer):
    """Returns a job that calls `get_state` after every batch of `packer`."""

    def save_states():
        iterator = iter(packer)
        for _ in iterator:
            iterator.get_state()

    return save_states


def generate_checkpoint_cases(data):
    """Yields a title and its batches."""
    documents = jobs.shuffle_source(open_flat_source(data))
    yield "concat-then-split", jobs.pack_documents(documents)
    wide_path = data.directory / "uint32.bin"
    data.tokens.astype(np.uint32).tofile(wide_path)
    wide_source = gp.TokenDataSource(wide_path, dtype=np.uint32, eos_id=corpus.EOS_ID)
    yield "the same, uint32", jobs.pack_documents(jobs.shuffle_source(wide_source))
    yield "the same, behind a `map`", jobs.pack_documents(documents.map(dict))
    options = {"packer_class": gp.BinPackIterDataset, "overlong": "split"}
    yield "bin packing", jobs.pack_documents(documents, **options)


def measure_checkpoints(workloads):
    lengths_by_name = workloads.sample_lengths("web", "short", token_count=TOKEN_COUNT)
    for name, lengths in lengths_by_name.items():
        timing.print_header(
            f"{name}: `get_state` after every batch", ["Case", "µs a batch", "slowdown"]
        )
        with corpus.create_temporary_corpus(lengths) as data:
            for title, batches in generate_checkpoint_cases(data):
                baseline_seconds, seconds = timing.time_jobs(
                    timing.make_consume_job(batches), make_save_job(batches)
                )
                microseconds = 1e6 * seconds / sum(1 for _ in batches)
                slowdown = timing.format_ratio(seconds, baseline_seconds)
                timing.print_row(title, f"{microseconds:.0f}", slowdown)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_fixed_shards,
        measure_checkpoints,
    )
