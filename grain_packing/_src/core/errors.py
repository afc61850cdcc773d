"""The exception types, and the one fallback from columns to elements."""

from collections.abc import Callable


class ColumnarReadUnsupportedError(ValueError):
    """The elements must be read one by one. Only this selects that slower path.

    Its text completes "Read element by element, because of ...".
    """


class InvalidDataError(ColumnarReadUnsupportedError):
    """An element or a file holds invalid data.

    In columns, the same elements are read again one by one, so that the error names
    the right element and is raised only when that element is due.
    """


class StorageError(OSError):
    """A failed read. It is retried by the next call, and never skipped."""


class MissingFileError(StorageError, FileNotFoundError):
    pass


class ForbiddenFileError(StorageError, PermissionError):
    pass


def read_with_fallback[T](
    read_columns: Callable[[], T],
    fall_back: Callable[[ColumnarReadUnsupportedError], T],
) -> T:
    """Returns `read_columns()`, or `fall_back(error)` if columns are unsupported."""
    try:
        return read_columns()
    except ColumnarReadUnsupportedError as error:
        cause = error.with_traceback(None)
    # Called outside the handler, so that its own errors are not chained to the cause.
    return fall_back(cause)


def make_changed_file_error(file_name: str) -> StorageError:
    return StorageError(
        f"The file {file_name!r} has changed since it was first opened: it was "
        "replaced, modified or truncated. Restore it, or create the dataset again."
    )


def make_read_error(file_names: list[str]) -> StorageError:
    return StorageError(
        f"An I/O error occurred while reading {file_names!r:.300}. Check the disk or "
        "the mount, and read again."
    )


def make_file_error(file_name: str, problem: str) -> InvalidDataError:
    return InvalidDataError(f"The file {file_name!r} {problem}")
