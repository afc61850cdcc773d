"""Measures the peak memory of each pipeline, on 20M and on 200M tokens."""

import collections

import grain
import numpy as np
import pyarrow as pa

import grain_packing as gp
from benchmarks import corpus, jobs, records, timing
from benchmarks.workloads import run_benchmarks


def generate_pipelines(data):
    """Yields a title and a dataset of batches for each format of the corpus `data`."""
    documents = jobs.shuffle_source(gp.MegatronDataSource(data.megatron_prefix))
    yield "Megatron files", jobs.pack_documents(documents)
    yield "the same, L=32,768", jobs.pack_documents(documents, 32768)
    bin_packed_batches = jobs.pack_documents(
        documents, packer_class=gp.BinPackIterDataset, overlong="split"
    )
    yield "the same, bin packing", bin_packed_batches

    source = gp.TokenDataSource(data.flat_path, dtype=np.uint16, eos_id=corpus.EOS_ID)
    yield "flat tokens", jobs.pack_documents(jobs.shuffle_source(source))

    documents = jobs.shuffle_source(data.hugging_face_dataset)
    yield "Hugging Face dataset", jobs.pack_documents(documents)

    documents = gp.ParquetIterDataset(data.parquet_path, "tokens", seed=0)
    yield "Parquet", jobs.pack_documents(documents)

    source = grain.sources.ArrayRecordDataSource(data.array_record_path)
    documents = jobs.shuffle_source(source).map(records.decode_record)
    yield "ArrayRecord", jobs.pack_documents(documents)


def trace_pipeline_bytes(batches):
    """Returns the peak bytes that an iteration over `batches` allocates.

    `tracemalloc` does not see Arrow's allocations, so they are sampled at each batch.
    """
    initial_arrow_bytes = pa.total_allocated_bytes()
    peak_arrow_bytes = 0

    def consume_batches():
        nonlocal peak_arrow_bytes
        peak_arrow_bytes = max(pa.total_allocated_bytes() for _ in batches)

    traced_bytes = timing.trace_peak_bytes(consume_batches)
    return traced_bytes + peak_arrow_bytes - initial_arrow_bytes


def measure_peak_memory(workloads):
    cells_by_title = collections.defaultdict(list)
    for token_count in (20_000_000, 200_000_000):
        lengths = workloads.sample_web_lengths(token_count=token_count)
        with corpus.create_temporary_corpus(lengths) as data:
            for title, batches in generate_pipelines(data):
                peak_bytes = trace_pipeline_bytes(batches)
                cells_by_title[title].append(f"{peak_bytes / 1e6:.0f}")
    timing.print_header(
        "Peak MB, excluding mapped pages", ["From", "20M tokens", "200M tokens"]
    )
    for title, cells in cells_by_title.items():
        timing.print_row(title, *cells)


if __name__ == "__main__":
    run_benchmarks(__doc__, measure_peak_memory)
