"""Times the streaming packers against Grain's, over common parent datasets."""

import itertools

import grain
import numpy as np

import grain_packing as gp
from benchmarks import corpus, jobs, records, timing
from benchmarks.workloads import NO_THREADS, make_packer_pair, run_benchmarks

LENGTH_STRUCT = {"tokens": jobs.ROW_LENGTH}
PACKER_TITLES = ("concat-then-split", "bin packing")
CORPUS_SIZES = (3, 10, 100, 1_000, 10_000, 100_000)


def tokenize_and_truncate(text):
    tokens = records.tokenize_record(text.encode())["tokens"]
    return {"tokens": tokens[: jobs.ROW_LENGTH]}


def make_parents(data):
    """Returns parent datasets over the corpus `data`, by title."""
    documents = grain.MapDataset.source(
        [{"tokens": np.int32(tokens)} for tokens in data.split_documents()]
    )
    record_source = grain.sources.ArrayRecordDataSource(data.array_record_path)
    decoded_records = jobs.shuffle_source(record_source).map(records.decode_record)
    hugging_face = jobs.shuffle_source(data.hugging_face_dataset.with_format("numpy"))
    texts = grain.MapDataset.source(records.sample_texts(data.lengths))
    halves = [documents[::2].shuffle(0), documents[1::2].shuffle(1)]
    filtered_documents = documents.filter(lambda element: element["tokens"][0] % 2)
    experimental = grain.experimental
    return {
        "ArrayRecord, shuffled": decoded_records.to_iter_dataset(),
        "Grain's Parquet reader": experimental.ParquetIterDataset(data.parquet_path),
        "Hugging Face dataset, shuffled": hugging_face.to_iter_dataset(),
        "text and a tokenizer": texts.map(tokenize_and_truncate).to_iter_dataset(),
        "`MapDataset.mix`": grain.MapDataset.mix(halves).to_iter_dataset(),
        "`IterDataset.mix`": grain.IterDataset.mix(
            [half.to_iter_dataset() for half in halves]
        ),
        "`InterleaveIterDataset`": experimental.InterleaveIterDataset(
            [half.to_iter_dataset(NO_THREADS) for half in halves], cycle_length=2
        ),
        "`WindowShuffleIterDataset`": experimental.WindowShuffleIterDataset(
            documents.to_iter_dataset(), window_size=1000, seed=0
        ),
        "a filter": filtered_documents.to_iter_dataset(),
    }


def make_packers(parent, length_struct=LENGTH_STRUCT, bin_count=128):
    """Returns our concat-then-split and Grain's, then our bin packer and Grain's."""
    options = {"length_struct": length_struct, "num_packing_bins": bin_count}
    return [
        *make_packer_pair(parent, length_struct=length_struct),
        gp.BinPackIterDataset(parent, **options),
        grain.experimental.BestFitPackIterDataset(parent, **options),
    ]


def format_speedups(seconds):
    """Returns a cell for each pair of our seconds and Grain's."""
    return [timing.format_speedup(*pair) for pair in itertools.batched(seconds, 2)]


def measure_parents(workloads):
    for name, lengths in workloads.sample_lengths("web", document_count=4000).items():
        timing.print_header(
            f"{name}: speedup over Grain",
            ["Parent", *PACKER_TITLES],
        )
        with corpus.create_temporary_corpus(lengths.clip(1, jobs.ROW_LENGTH)) as data:
            for title, parent in make_parents(data).items():
                seconds = timing.time_datasets(*make_packers(parent), round_count=3)
                timing.print_row(title, *format_speedups(seconds))


def make_first_rows_job(packer, row_count):
    """Returns a job that reads from a new iterator, so it pays for all read-ahead."""

    def read_first_rows():
        iterator = iter(packer)
        timing.consume(itertools.islice(iterator, row_count))
        iterator.close()

    return read_first_rows


def measure_repeated_corpora(workloads):
    row_count = workloads.scale_count(128)
    timing.print_header(
        f"`shuffle().repeat()`: speedup over Grain, for the first {row_count} rows",
        ["Documents", *PACKER_TITLES, *(f"{title}, `map`" for title in PACKER_TITLES)],
    )
    for document_count in CORPUS_SIZES:
        with corpus.create_temporary_corpus(np.full(document_count, 32)) as data:
            source = gp.TokenDataSource(
                data.flat_path, dtype=np.uint16, eos_id=corpus.EOS_ID
            )
            documents = jobs.shuffle_source(source).repeat()
            parents = [documents, documents.map(dict)]
            packers = [
                packer
                for parent in parents
                for packer in make_packers(
                    parent.to_iter_dataset(), {"tokens": 64}, bin_count=8
                )
            ]
            seconds = timing.time_jobs(
                *(make_first_rows_job(packer, row_count) for packer in packers),
                round_count=1 if document_count < 100 else 3,
            )
            timing.print_row(f"{document_count:,}", *format_speedups(seconds))


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_parents,
        measure_repeated_corpora,
        peers=["datasets", "tokenizers"],
    )
