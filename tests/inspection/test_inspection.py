"""Tests for summarize, format_rows and plot_rows."""

import time
from unittest import mock

import grain
import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

from grain_packing import FeatureSummary, format_rows, plot_rows, summarize
from tests.helpers import (
    bin_pack,
    concat_split,
    make_documents,
    make_iter_dataset,
    make_map_dataset,
)

matplotlib.use("Agg")
ROWS = concat_split(make_documents([3, 1, 2, 4]), 4)


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    pyplot.close("all")


def make_row(*segments):
    """Returns a row with the given `(segment_id, length)` pairs."""
    return {"x_segment_ids": np.repeat(*zip(*segments))}


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        ROWS.batch(2),
        next(iter(ROWS.batch(3))),
        ROWS.batch(1).batch(3).map(jax.device_put),
        make_map_dataset(list(ROWS)),
        grain.experimental.ConcatThenSplitIterDataset(
            make_iter_dataset(make_documents([3, 1, 2, 4])), length_struct={"x": 4}
        ),
    ],
)
def test_rows_and_batches_give_identical_statistics(rows):
    summary = summarize(rows)
    assert (summary.rows, summary.reached_limit) == (3, False)
    assert summary.features == {"x": FeatureSummary(4, 10, 1 - 10 / 12, 5 / 3, 2)}


def test_reports_statistics_per_feature():
    rows = bin_pack([{"a": [1, 1], "b": []}, {"a": [1], "b": [1]}], {"a": 4, "b": 10})
    assert str(summarize(rows)).splitlines() == [
        "1 row",
        "feature  length  tokens  padding  segments/row  most",
        "a             4       3   25.00%           2.0     2",
        "b            10       1   90.00%           1.0     2",
    ]


def test_limit_stops_reading_infinite_dataset():
    dataset = concat_split(make_map_dataset(make_documents([3])).repeat(), 4).batch(7)
    summary = summarize(dataset)
    assert (summary.rows, summary.features["x"].tokens) == (10_000, 40_000)
    assert str(summary).startswith("10,000 rows (the limit)")
    assert len(format_rows(dataset, limit=3).splitlines()) == 4


def test_slow_summary_shows_progress_bar_on_terminal(capsys):
    def yield_rows_after_delay():
        time.sleep(1.2)
        yield from ROWS

    with mock.patch("sys.stderr.isatty", return_value=True):
        assert summarize(yield_rows_after_delay(), limit=50).rows == 3
    assert "3/50" in capsys.readouterr().err


def test_handles_empty_input():
    assert summarize([]).rows == 0
    assert format_rows([]) == "no rows"
    with pytest.raises(ValueError, match="no rows"):
        plot_rows([])


@pytest.mark.parametrize("inspect_rows", [summarize, format_rows, plot_rows])
def test_rejects_unpacked_elements(inspect_rows):
    with pytest.raises(ValueError, match=r"a dict with \['x'\].*output of a packer"):
        inspect_rows(make_documents([3]))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (make_row((1, 500), (2, 250), (0, 250)), "aaaabb.."),
        (make_row((1, 999), (0, 1)), "aaaaaaa."),
        (make_row((1, 1), (0, 999)), "a......."),
        (make_row((1, 2), (2, 2), (3, 996)), "*ccccccc"),
        (make_row((1, 999), (2, 1)), "aaaaaaab"),
        (make_row((1, 1), (0, 1), (2, 2)), "a.bb"),
        (make_row((0, 2**17)), "........"),
    ],
)
def test_renders_boundaries_and_padding_at_any_row_length(row, expected):
    assert format_rows(row, width=8).split("|")[1] == expected


def test_feature_argument_selects_one_feature():
    row = {"a_segment_ids": [1], "b_segment_ids": [1, 2]}
    assert format_rows(row, feature="b") == "b: length 2\n0 |ab| 2 segments, 0 padding"
    assert plot_rows(row, feature="b").get_xlim() == (0, 2)
    with pytest.raises(ValueError, match="feature names 'c'"):
        format_rows(row, feature="c")


def test_plot_uses_one_color_per_segment():
    ax = plot_rows(make_row((1, 10), (2, 10), (3, 10), (0, 10)))
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1]
    points = ax.transData.transform([(x, 0) for x in (2, 8, 15, 25, 35)]).astype(int)
    colors = [tuple(pixels[y, x]) for x, y in points]
    first_start, first_end, second, third, padding = colors
    assert first_start == first_end
    assert len({first_start, second, third, padding}) == 4
    assert len(set(padding[:3])) == 1


def test_escapes_control_characters_and_mathtext_in_feature_names():
    row = {"$\\oops$\x1b[2J_segment_ids": [1]}
    assert "\x1b" not in format_rows(row) + str(summarize(row))
    ax = plot_rows(row)
    ax.figure.canvas.draw()
    assert "oops" in ax.get_title()
