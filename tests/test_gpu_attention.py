"""Runs GPU attention kernels on each row layout. They need Hopper or newer."""

import functools

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks import attention

requires_gpu = pytest.mark.skipif(
    not cudnn.check_compute_capability("9.0"), reason="needs a Hopper or newer GPU"
)
LAYOUTS = attention.make_layouts()
# Several times the rounding error of bfloat16.
TOLERANCE = 0.01


@requires_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cudnn_matches_dense_mask(layout):
    errors = attention.compare_with_dense_mask(attention.run_cudnn, LAYOUTS[layout])
    assert all(error < TOLERANCE for error in errors), errors


@requires_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_varlen_attention_matches_dense_mask(layout):
    pytest.importorskip("torch.nn.attention.varlen")
    errors = attention.compare_with_dense_mask(attention.run_varlen, LAYOUTS[layout])
    assert all(error < TOLERANCE for error in errors), errors


def test_comparison_detects_leaks_and_unwritten_padding():
    ids = np.int32([[1, 1, 0, 2, 2, 0], [0] * 6])
    reference = jax.jit(
        functools.partial(attention.differentiate, attention.attend_dense)
    )

    def count_failures(kernel_ids, padding_value):
        def run_kernel(ids, inputs):
            is_real = (ids > 0)[..., None, None]
            results = reference(kernel_ids, *map(np.float32, inputs))
            return [np.where(is_real, x, padding_value) for x in results]

        errors = attention.compare_with_dense_mask(run_kernel, ids)
        return sum(not error < TOLERANCE for error in errors)

    assert count_failures(ids, 0) == 0
    assert count_failures(ids.clip(max=1), 0) == 4
    assert count_failures(ids, np.nan) == 4
    # The loss masks a finite output on padding, but not the three gradients.
    assert count_failures(ids, 1) == 3
