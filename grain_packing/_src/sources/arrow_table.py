"""Zero-copy views of Arrow tables, Hugging Face datasets and memory-mapped files.

Files may be in Arrow's file format or its stream format. `datasets` is never imported.
"""

import json
import os
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from grain_packing._src.core import arguments, errors, interfaces
from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.interfaces import ColumnSource, ColumnTable
from grain_packing._src.core.lazy_buffer import map_lazily
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.io import files, urls
from grain_packing._src.io.paths import (
    FileList,
    FileNaming,
    is_path,
    open_paths,
    to_absolute,
)
from grain_packing._src.sources import format_detection, splits
from grain_packing._src.sources.arrow_column import ArrowColumn, has_valid_offsets

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def check_columns(columns: Any, available: Sequence[str], origin: str) -> list[str]:
    """Returns the distinct names in `columns`. `origin` names the data in errors."""
    names = list(arguments.check_name_or_names("columns", columns))
    if not names:
        raise ValueError(f"columns is empty. Pass one or more of {list(available)}.")
    arguments.check_subset("columns", names, f"the columns of {origin}", available)
    return list(dict.fromkeys(names))


def unify_schemas(schemas: Sequence[Any], source_files: Sequence[files.File]) -> Any:
    """Returns a schema that can hold the values of all files, given one per file."""
    common = schemas[0]
    for schema, file in zip(schemas, source_files):
        if schema == common:
            continue
        try:
            common = pa.unify_schemas([common, schema], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            raise make_file_error(
                file.name,
                f"has columns of the types {schema.types}, but earlier files have "
                f"{common.types}. Create one source each, and concatenate or mix them.",
            ) from None
    return common


class ArrowRows(ColumnSource):
    """The rows of concatenated tables: row i is their row `order[i]`, or their row i.

    Attributes:
        columns: The columns by name.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        schema: Any,
        order: Array | None = None,
        describe_row: Callable[[int], str] = "row {:,}".format,
        mapped_files: files.MappedFiles | None = None,
    ) -> None:
        """`describe_row(i)` gives the origin of row i, for error messages."""
        self.columns = {}
        for field in schema:
            chunks = [chunk for table in tables for chunk in table[field.name].chunks]
            self.columns[field.name] = ArrowColumn(field, chunks, mapped_files)
        self._order = order
        self._length = sum(map(len, tables)) if order is None else len(order)
        self._describe_row = describe_row

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = interfaces.normalize_index(index, self._length)
        row_index = index if self._order is None else self._order.item(index)
        element = {}
        for name, column in self.columns.items():
            if column.has_null_in(row_index):
                raise errors.InvalidDataError(
                    f"Column {name!r} contains a null in {self._describe_row(index)}. "
                    "Filter out such rows, or fill the nulls."
                )
            element[name] = column.get_value(row_index)
        return element

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        if self._order is not None:
            indices = self._order[indices].astype(np.int64, copy=False)
        table: ColumnTable = dict.fromkeys(self.columns)
        for name in features & table.keys():
            table[name] = self.columns[name].locate_rows(indices)
        return table


def make_dataset_rows(dataset: Any, columns: list[str]) -> ArrowRows:
    # `select`, `shuffle` and `filter` keep the table, and list its rows in `_indices`.
    order = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    table = dataset.data.table.select(columns)
    return ArrowRows([table], table.schema, order)


class HuggingFaceColumns(ColumnSource):
    """Columns with the same values as `dataset[i]`, but possibly narrower dtypes."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        options = dataset.format
        outputs_all = options["output_all_columns"]
        names = dataset.column_names if outputs_all else options["columns"]
        self._rows = make_dataset_rows(dataset, names)
        # The array formats give float32, and the Python format gives float64.
        is_python = options["type"] in (None, "python")
        self._float_dtype = np.dtype(np.float64 if is_python else np.float32)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def get_spec(self, name: str) -> FeatureSpec | None:
        """Returns the spec of the column `name` in the dataset's format, if known."""
        column = self._rows.columns.get(name)
        spec = None if column is None else column.spec
        if spec is None:
            return None
        dtype = self._float_dtype if spec.dtype.kind == "f" else np.dtype(np.int64)
        return FeatureSpec(dtype, spec.shape)

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        for name in features & self._rows.columns.keys():
            if self._rows.columns[name].is_non_numeric_extension:
                reason = f"the column {name!r}, which the dataset decodes"
                raise errors.ColumnarReadUnsupportedError(reason)
        table = self._rows.locate_columns(indices, features)
        if self._float_dtype == np.float32:
            for name, column in table.items():
                if column is not None and column.buffers[0].dtype == np.float64:
                    (table[name],) = map_lazily(_cast_to_float32, column)
        return table


def _cast_to_float32(values: Array) -> tuple[Array]:
    return (values.astype(np.float32),)


class ArrowFiles:
    """Columns of memory-mapped Arrow files.

    Attributes:
        rows: The rows of all files.
    """

    def __init__(self, source_files: list[files.File], columns: Any) -> None:
        self._mapped_files = files.MappedFiles(source_files)
        mapping = self._mapped_files.mapping
        # Slices record their parent buffer, so all files can be read as one array.
        buffer = pa.py_buffer(mapping.data)
        tables = [
            _read_table(buffer.slice(start, file.size), file.name, columns)
            for file, start in zip(source_files, mapping.starts.tolist())
        ]
        schema = unify_schemas([table.schema for table in tables], source_files)
        self.rows = ArrowRows(tables, schema, mapped_files=self._mapped_files)
        self._row_offsets = compute_offsets(np.array(list(map(len, tables))))

    def check_unchanged(self, row_indices: Array | int) -> None:
        """Must precede a read of these rows, since a truncated file causes SIGBUS."""
        file_indices = self._row_offsets[1:-1].searchsorted(row_indices, "right")
        self._mapped_files.check_unchanged(file_indices)


def open_files(paths: Any) -> list[files.File]:
    for path in filter(is_path, paths if isinstance(paths, list | tuple) else [paths]):
        _check_path(to_absolute(path))
    naming = FileNaming((".arrow", ".feather", ".arrows"), _exclude_cache_files)
    return open_paths("data", paths, naming, {}, _open_local_files)


def _open_local_files(file_list: FileList) -> list[files.File]:
    for path in filter(urls.is_url, file_list.paths):
        _check_path(path)
    return files.open_files(file_list.paths, {})[0]


def _check_path(path: str) -> None:
    if urls.is_url(path):
        raise ValueError(
            f"{urls.redact_urls(path)!r} is a URL, but Arrow files are memory-mapped. "
            "Download or mount them, or read Parquet with ParquetIterDataset."
        )
    if os.path.exists(os.path.join(path, "dataset_dict.json")):
        choices = sorted(entry.path for entry in os.scandir(path) if entry.is_dir())
        raise ValueError(f"{path!r} contains several splits. Pass one of {choices}.")


def _exclude_cache_files(paths: list[str]) -> list[str]:
    """Omits the files that Hugging Face's `map` and `shuffle` write beside the data."""
    names_by_directory: dict[str, list[str]] = {}
    for directory, name in map(os.path.split, paths):
        names_by_directory.setdefault(directory, []).append(name)
    data_paths = []
    for directory, names in names_by_directory.items():
        saved_names = _list_saved_files(directory)
        if saved_names is None:
            data_names = [name for name in names if not name.startswith("cache-")]
        else:
            data_names = [name for name in saved_names if name in names]
        data_paths += [os.path.join(directory, name) for name in data_names or names]
    return splits.check_arrow_split(sorted(data_paths))


def _list_saved_files(directory: str) -> list[str] | None:
    """Returns the data files that `save_to_disk` recorded, which must all exist."""
    state_path = os.path.join(directory, "state.json")
    if not os.path.isfile(state_path):
        return None
    with open(state_path, "rb") as file:
        entries = json.load(file).get("_data_files")
    names = entries and [entry["filename"] for entry in entries]
    for name in names or ():
        if not os.path.exists(os.path.join(directory, name)):
            raise FileNotFoundError(
                f"The dataset in {directory!r} lacks its file {name!r}. Copy it again."
            )
    return names


def _read_table(content: Any, path: str, columns: Any) -> Any:
    """Returns a table of `columns` whose arrays are views of `content`."""
    head = content[: files.HEAD_BYTES].to_pybytes()
    stream = pa.BufferReader(content)
    is_stream = not head.startswith(b"ARROW1")
    try:
        if not is_stream:
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif content[-8:].to_pybytes() == _END_OF_STREAM:
            batches = reader = pa.ipc.open_stream(stream)
        else:
            raise pa.ArrowInvalid("it has no Arrow header or end-of-stream marker")
        names = check_columns(columns, reader.schema.names, repr(path))
        views = [_check_view(batch.select(names), content, path) for batch in batches]
    except (OSError, pa.ArrowInvalid) as error:
        problem = f"is truncated, corrupt or not Arrow ({error})."
        description = format_detection.describe_format(path, head)
        if description is not None and "ArrowDataSource" not in description:
            problem = f"is not Arrow, but {description}."
        raise make_file_error(path, problem) from error
    if is_stream and stream.tell() != content.size:
        raise make_file_error(
            path,
            f"is corrupt: its stream ends at byte {stream.tell():,} of "
            f"{content.size:,}, possibly at a zeroed page. Copy or write it again.",
        )
    return pa.Table.from_batches(views, pa.schema(map(reader.schema.field, names)))


def _check_view(batch: Any, content: Any, path: str) -> Any:
    """Returns `batch` if it lies within `content` and has valid offsets."""
    for name, column in zip(batch.schema.names, batch.columns):
        for buffer in filter(None, column.buffers()):
            if not 0 <= buffer.address - content.address < content.size:
                raise make_file_error(
                    path,
                    "is compressed, so it cannot be memory-mapped. Write it with "
                    "compression='uncompressed', or read it and pass the table.",
                )
        if not has_valid_offsets(column, must_cover_values=True):
            raise make_file_error(
                path,
                f"is corrupt: the offsets of column {name!r} decrease or do not cover "
                "its values, possibly due to a zeroed page. Copy or write it again.",
            )
    return batch
