"""Renders packed rows as text (`format_rows`) or with matplotlib (`plot_rows`)."""

import string
from typing import TYPE_CHECKING

from grain_packing._src.core import arguments
from grain_packing._src.inspection import summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Gray is reserved for padding.
_SEGMENT_COLORS = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#76b7b2"),
    *("#edc948", "#b07aa1", "#9c755f", "#ff9da7"),
)
_PADDING_COLOR = "#e4e4e4"


def format_rows(
    rows: summary.RowsOrBatches,
    *,
    limit: int = 16,
    width: int = 64,
    feature: str | None = None,
) -> str:
    """Renders each row as a line, with a letter per segment and dots for padding.

    A long row is scaled down to `width`, and any padding still gets a dot. A `*`
    marks a column in which several segments start.

    >>> print(format_rows({"x_segment_ids": [[1, 1, 1, 2, 2, 3], [1, 1, 0, 0, 0, 0]]}))
    x: length 6
    0 |aaabbc| 3 segments, 0 padding
    1 |aa....| 1 segment, 4 padding

    Args:
        rows: A dataset or other iterable of rows or batches, or one row or batch.
        limit: The maximum number of rows to render.
        width: The maximum number of columns per row.
        feature: The feature to render, or None for all.
    """
    width = arguments.check_integer("width", width, minimum=2)
    sections = []
    for name, feature_rows in summary.read_segments(rows, limit, feature).items():
        length = sum(segment.length for segment in feature_rows[0])
        scale = f", {length / width:g} tokens a column" if length > width else ""
        lines = [f"{summary.escape_name(name)}: length {length:,}{scale}"]
        index_width = len(str(len(feature_rows) - 1))
        for row_index, row in enumerate(feature_rows):
            count = sum(segment.id != 0 for segment in row)
            padding = sum(segment.length for segment in row if segment.id == 0)
            lines.append(
                f"{row_index:>{index_width}} |{_render_row(row, width)}| "
                f"{count:,} segment{'s' * (count != 1)}, {padding:,} padding"
            )
        sections.append("\n".join(lines))
    return "\n\n".join(sections) or "no rows"


def _render_row(row: list[summary.Segment], width: int) -> str:
    length = row[-1].start + row[-1].length
    width = min(width, length)
    cells = [""] * width
    previous_column = -1
    for segment in row:
        column = segment.start * width // length
        if segment.id == 0:
            if column == previous_column and column + 1 < width:
                column += 1
            cells[column:] = "." * (width - column)
            continue
        letter = string.ascii_lowercase[(segment.id - 1) % 26]
        cells[column:] = letter * (width - column)
        if column == previous_column:
            cells[column] = "*"
        previous_column = column
    return "".join(cells)


def plot_rows(
    rows: summary.RowsOrBatches,
    *,
    limit: int = 32,
    feature: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plots each row as a bar, with a color per segment and hatched gray padding.

    It requires matplotlib, which the `plot` extra installs.

    >>> ax = plot_rows({"x_segment_ids": [[1, 1, 2, 2], [1, 0, 0, 0]]})
    >>> ax.get_title()
    'x: 37.5% padding'

    Args:
        rows: A dataset or other iterable of rows or batches, or one row or batch.
        limit: The maximum number of rows to plot.
        feature: The feature to plot, or None for the first.
        ax: The axes to plot on, or None for a new figure.

    Returns:
        The axes. `ax.figure.savefig(path)` saves the figure.
    """
    from matplotlib import collections, pyplot, ticker

    rows_by_feature = summary.read_segments(rows, limit, feature)
    if not rows_by_feature:
        raise ValueError("rows is empty: there are no rows to plot. Pass at least one.")
    name, feature_rows = next(iter(rows_by_feature.items()))
    if ax is None:
        height = min(1.2 + 0.22 * len(feature_rows), 12)
        _, ax = pyplot.subplots(figsize=(9, height), layout="constrained")

    boxes = [(y, segment) for y, row in enumerate(feature_rows) for segment in row]
    tokens = [(y, segment) for y, segment in boxes if segment.id]
    padding = [(y, segment) for y, segment in boxes if not segment.id]
    colors = [_SEGMENT_COLORS[(s.id - 1) % len(_SEGMENT_COLORS)] for _, s in tokens]
    ax.add_collection(
        collections.PolyCollection(
            [_compute_corners(*box) for box in tokens], facecolors=colors, linewidths=0
        )
    )
    ax.add_collection(
        collections.PolyCollection(
            [_compute_corners(*box) for box in padding],
            facecolors=_PADDING_COLOR,
            edgecolors="#999999",
            hatch="////",
            linewidths=0,
        )
    )
    padding_count = sum(segment.length for _, segment in padding)
    padding_fraction = padding_count / sum(segment.length for _, segment in boxes)
    title = f"{summary.escape_name(name)}: {padding_fraction:.1%} padding"
    ax.set_title(title, parse_math=False)
    ax.set_xlim(0, max(segment.start + segment.length for _, segment in boxes))
    ax.set_ylim(len(feature_rows) - 0.5, -0.5)
    ax.set(xlabel="position in the row", ylabel="row")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _compute_corners(y: int, segment: summary.Segment) -> list[tuple[float, float]]:
    left, right = segment.start, segment.start + segment.length
    top, bottom = y - 0.4, y + 0.4
    return [(left, top), (right, top), (right, bottom), (left, bottom)]
