"""Checks `gather_spans` against a slice per span."""

import ctypes
import mmap
import multiprocessing

import jax.numpy as jnp
import numpy as np
import pytest

from grain_packing._src.core.feature_spec import FeatureSpec
from grain_packing._src.core.spans import OutputLayout, Spans, gather_spans


def sample_spans(rng, buffer_lengths, span_count, median_size):
    """Returns spans that may be empty, adjacent, or at either end of their buffer."""
    indices = rng.integers(0, len(buffer_lengths), span_count)
    lengths = np.array(buffer_lengths)[indices]
    sizes = rng.lognormal(np.log(median_size), 1.2, span_count).astype(int)
    sizes = np.minimum(sizes * (rng.random(span_count) > 0.05), lengths)
    fractions = rng.uniform(-0.2, 1.2, span_count).clip(0, 1)
    starts = (fractions * (lengths - sizes)).astype(int)
    for index in rng.integers(0, span_count, span_count // 3):
        adjacent_start = starts[index - 1] + sizes[index - 1]
        starts[index] = min(adjacent_start, lengths[index] - sizes[index])
    return Spans(indices if len(buffer_lengths) > 1 else None, starts, sizes)


def sample_layout(rng, sizes, max_gap):
    gaps = rng.integers(0, max_gap + 1, len(sizes) + 1)
    offsets = gaps.cumsum() + np.append(0, sizes.cumsum())
    return OutputLayout(offsets[:-1], offsets.item(-1))


def check_gather(buffers, spans, spec, layout):
    has_gaps = layout.entry_count > spans.size.sum()
    output = gather_spans(buffers, spans, spec, layout if has_gaps else None)
    assert output.shape == (layout.entry_count, *spec.shape)
    assert output.dtype == spec.dtype
    assert output.flags.writeable and output.flags.c_contiguous
    assert not any(np.shares_memory(output, buffer) for buffer in buffers)
    expected = spans.get_slices(buffers)
    actual = Spans(None, layout.offsets, spans.size).get_slices([output])
    expected_values = np.concatenate([part.astype(spec.dtype) for part in expected])
    assert np.array_equal(np.concatenate(actual), expected_values)


@pytest.mark.parametrize("max_gap", [0, 1, 700])
@pytest.mark.parametrize("buffer_lengths", [[9000], [10**6], [5000, 3, 800]], ids=str)
@pytest.mark.parametrize("span_count", [1, 100, 600])
@pytest.mark.parametrize("median_size", [2, 15, 400])
def test_spans_of_any_size_equal_slices(
    median_size, span_count, buffer_lengths, max_gap
):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        buffers = [rng.integers(0, 2**31, n, np.int32) for n in buffer_lengths]
        spans = sample_spans(rng, buffer_lengths, span_count, median_size)
        layout = sample_layout(rng, spans.size, max_gap)
        check_gather(buffers, spans, FeatureSpec(np.dtype(np.int32)), layout)


@pytest.mark.parametrize("shape", [(), (3,), (2, 100), (0,)], ids=str)
@pytest.mark.parametrize(
    ("source_dtype", "dtype"),
    [
        ("u2", "i4"),
        ("u4", "i4"),
        ("i8", "u8"),
        (">u4", "i4"),
        ("i4", "f4"),
        ("?", "i1"),
        ("M8[s]", "M8[us]"),
        ("O", "O"),
        (jnp.bfloat16, jnp.bfloat16),
        (jnp.bfloat16, "f4"),
    ],
)
@pytest.mark.parametrize("stride", [1, 2])
def test_any_dtype_and_shape_equals_slices(stride, source_dtype, dtype, shape):
    rng = np.random.default_rng(0)
    buffer = rng.integers(0, 200, (2000, *shape)).astype(source_dtype)[::stride]
    buffer.flags.writeable = False
    spans = sample_spans(rng, [len(buffer)], span_count=200, median_size=40)
    layout = sample_layout(rng, spans.size, max_gap=3)
    check_gather([buffer], spans, FeatureSpec(np.dtype(dtype), shape), layout)


def gather_between_protected_pages():
    memory = mmap.mmap(-1, 401 * mmap.PAGESIZE)
    buffer = np.frombuffer(memory, np.uint8)
    pages = buffer.reshape(-1, mmap.PAGESIZE)
    pages[:] = np.random.default_rng(0).integers(0, 256, pages.shape)
    for page in pages[::2]:
        address = ctypes.c_void_p(page.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    starts = np.arange(1, len(pages), 2) * mmap.PAGESIZE
    spans = Spans(None, starts, np.full(len(starts), mmap.PAGESIZE))
    layout = OutputLayout(np.arange(1, len(starts) + 1) * 5000, 202 * 5000)
    check_gather([buffer], spans, FeatureSpec(buffer.dtype), layout)


def test_no_entry_outside_the_spans_is_read():
    """Of a mapped file, only the pages of the spans are known to be readable."""
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=gather_between_protected_pages, daemon=True)
    process.start()
    process.join(timeout=120)
    assert process.exitcode == 0


@pytest.mark.filterwarnings("error")
def test_cast_sees_no_uninitialized_entry():
    spans = Spans(None, np.arange(50), np.ones(50, int))
    layout = OutputLayout(np.arange(50) * 2, 100)
    # NumPy reuses the memory of a small array for the next one of its size.
    np.full(100, 1e300)
    check_gather([np.ones(50)], spans, FeatureSpec(np.dtype(np.float32)), layout)
