"""Arrow data as a source. pyarrow is imported only when a source is created."""

from collections.abc import Set
from typing import TYPE_CHECKING, Any

from grain_packing._src.core import arguments, interfaces
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import ColumnSource, ColumnTable
from grain_packing._src.io import files

if TYPE_CHECKING:
    from grain_packing._src.sources.arrow_table import ArrowFiles, HuggingFaceColumns

_SUPPORTED_FORMATS = (None, "python", "numpy", "torch")


class ArrowDataSource(ColumnSource):
    """A zero-copy view of columns of Arrow data. It requires the `arrow` extra.

    `source[i]` is a dict. A list column gives an array in the column's dtype, with one
    dimension per level of nesting. Other columns give scalars or strings. A null
    raises an error that names its row.

    >>> import pyarrow as pa
    >>> table = pa.table({"ids": [[1, 2], [3]], "url": ["a", "b"], "year": [1, 2]})
    >>> ArrowDataSource(table, ["ids", "url"])[0]
    {'ids': array([1, 2]), 'url': 'a'}

    Args:
        data: A Hugging Face `Dataset`, whose format is ignored; a pyarrow table or
            a DataFrame; or uncompressed Arrow files, as a path, a glob, a directory or
            a list of those. A directory from `save_to_disk` gives that dataset's rows.
        columns: The name or names of the columns to read.

    Attributes:
        paths: The paths of the files, or an empty list if `data` names none.
    """

    def __init__(self, data: Any, columns: str | list[str] | tuple[str, ...]) -> None:
        import pyarrow as pa

        from grain_packing._src.sources import arrow_table
        from grain_packing._src.sources.arrow_table import check_columns

        self.paths: list[str] = []
        self._files: list[files.File] = []
        arguments.reject_dataset_dict("data", data)
        if arguments.is_data_frame(data):
            column_names = check_columns(columns, list(data.columns), "the DataFrame")
            data = pa.table(data[column_names])
        if isinstance(data, pa.RecordBatch):
            data = pa.Table.from_batches([data])
        if isinstance(data, pa.Table):
            self._columns = check_columns(columns, data.column_names, "the table")
            self._data = data.select(self._columns)
        elif is_hugging_face_dataset(data):
            self._columns = check_columns(columns, data.column_names, "the dataset")
            self._data = data
        elif type(data).__module__.startswith("datasets."):
            raise ValueError(
                f"data must support random access, but is a {type(data).__name__}. "
                "Pass one split of a dataset that is loaded without streaming=True."
            )
        else:
            self._files = arrow_table.open_files(data)
            self.paths = [file.name for file in self._files]
            self._arrow_files = arrow_table.ArrowFiles(self._files, columns)
            self._columns = list(self._arrow_files.rows.columns)
        self._length = len(self._rows)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self._files:
            row_index = interfaces.normalize_index(index, len(self))
            self._arrow_files.check_unchanged(row_index)
        return self._rows[index]

    def __repr__(self) -> str:
        if self.paths:
            origin = files.describe_files(self.paths)
        else:
            origin = type(self._data).__name__
        return f"ArrowDataSource({origin}, columns={self._columns}, {len(self):,} rows)"

    def __getstate__(self) -> dict[str, Any]:
        cached = ("_rows", "_arrow_files")
        return {name: value for name, value in vars(self).items() if name not in cached}

    @locked_cached_property
    def _arrow_files(self) -> "ArrowFiles":
        from grain_packing._src.sources.arrow_table import ArrowFiles

        return ArrowFiles(self._files, self._columns)

    @locked_cached_property
    def _rows(self) -> ColumnSource:
        from grain_packing._src.sources import arrow_table

        if self._files:
            return self._arrow_files.rows
        if is_hugging_face_dataset(self._data):
            return arrow_table.make_dataset_rows(self._data, self._columns)
        return arrow_table.ArrowRows([self._data], self._data.schema)

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        if self._files:
            self._arrow_files.check_unchanged(indices)
        return self._rows.locate_columns(indices, features)

    def get_cache_key(self) -> str | None:
        if not self._files:
            return None
        return f"{self!r} {files.hash_file_versions(self._files)}"


def is_hugging_face_dataset(data: Any) -> bool:
    class_names = [(base.__module__, base.__name__) for base in type(data).__mro__]
    return ("datasets.arrow_dataset", "Dataset") in class_names


def get_hugging_face_columns(data: Any) -> "HuggingFaceColumns | None":
    """Returns None unless `data` is a `Dataset` that does not transform its table."""
    if not is_hugging_face_dataset(data) or type(data).__name__ != "Dataset":
        return None
    if data.format["type"] not in _SUPPORTED_FORMATS or data.format["format_kwargs"]:
        return None
    if not hasattr(data, "_indices"):
        return None
    from grain_packing._src.sources.arrow_table import HuggingFaceColumns

    return HuggingFaceColumns(data)
