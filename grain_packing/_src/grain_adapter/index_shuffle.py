"""Grain's `index_shuffle`, on arrays.

It encrypts an index with four rounds of the Simon cipher, on a block just wide enough
for the dataset's length, and repeats that until the result is in range (cycle walking).

The block has at least 16 bits, so an index of a short dataset takes about
`2**16 / length` steps, and each epoch about `2**16`. Those walks have their own
routines, which advance many epochs together.
"""

import functools
import math
from typing import Any

import numpy as np

from grain_packing._src.core.feature_spec import Array

# Up to this length, a dataset is short: most of the smallest block is out of range.
MAX_SHORT_LENGTH = 2**15
SEED_MODULUS = 2**32

_MIN_HALF_BITS = 8
_MIN_BLOCK_SIZE = 2 ** (2 * _MIN_HALF_BITS)
# The round function is a lookup table for half blocks of up to this many bits.
_MAX_TABLE_BITS = 16
# Up to these many walks, a Python loop is faster than array operations.
_MAX_SCALAR_WALKS = 10
_MAX_SCALAR_SHORT_WALKS = 32
# An epoch is cut into at least this many walks, which then advance in parallel.
_MIN_WALKS_PER_EPOCH = 2**11
# The arrays of this many walks fit in the CPU's cache.
_MAX_PARALLEL_WALKS = 2**16
# Finished walks are removed this many times during a walk of mean length.
_COMPACTIONS_PER_WALK = 4


def estimate_step_count(length: int) -> int:
    """Returns about how many encryptions one index of a dataset of `length` takes."""
    return max(1, _MIN_BLOCK_SIZE // length) if length > 1 else 0


def permute_long(offsets: Array, length: int, seed: int) -> Array:
    """Returns the shuffled `offsets` of one epoch."""
    half_bits = max(_MIN_HALF_BITS, -(-math.ceil(math.log2(length - 1)) // 2))
    result = offsets.copy()
    pending_indices = np.arange(len(offsets))
    values = offsets
    keys = _generate_round_keys(seed)
    while len(pending_indices) > _MAX_SCALAR_WALKS:
        values = _encrypt(values, half_bits, keys)
        result[pending_indices] = values
        out_of_range = (values >= length).nonzero()[0]
        pending_indices, values = pending_indices[out_of_range], values[out_of_range]
    for index, value in zip(pending_indices.tolist(), values.tolist()):
        value = _encrypt(value, half_bits, keys)
        while value >= length:
            value = _encrypt(value, half_bits, keys)
        result[index] = value
    return result


def permute_short(offsets: Array, length: int, seeds: Array) -> Array:
    """Returns each of `offsets`, shuffled with the corresponding one of `seeds`."""
    return _walk_smallest_block(offsets, length, _make_key_masks(seeds))


def compute_permutations(length: int, seeds: Array) -> Array:
    """Returns uint16 `[seeds, length]`, the whole epochs of a short dataset."""
    walk_count = max(length, _MIN_WALKS_PER_EPOCH)
    chunk_count = -(-len(seeds) * walk_count // _MAX_PARALLEL_WALKS)
    permutations = []
    for masks in np.array_split(_make_key_masks(seeds), chunk_count, axis=1):
        starts = np.tile(np.arange(walk_count, dtype=np.uint16), masks.shape[1])
        ends = _walk_smallest_block(starts, walk_count, masks.repeat(walk_count, 1))
        permutations.append(_shorten_permutations(ends.reshape(-1, walk_count), length))
    return np.concatenate(permutations)


def _shorten_permutations(permutations: Array, length: int) -> Array:
    """Cycle-walks each row of `permutations` down to a permutation of `length`."""
    row_starts = np.arange(0, permutations.size, permutations.shape[1])[:, None]
    successors = permutations + row_starts
    result = successors[:, :length].copy()
    # Values in range become fixed points, so each pass can double the stride.
    successors[:, :length] = row_starts + np.arange(length)
    while (result - row_starts).max() >= length:
        result = successors.take(result)
        successors = successors.take(successors)
    return (result - row_starts).astype(np.uint16)


def _walk_smallest_block(starts: Array, length: int, masks: Array) -> Array:
    """Cycle-walks each of `starts` under its own column of `_make_key_masks`."""
    table = _make_double_round_table()
    result = np.empty(len(starts), np.uint16)
    pending_indices = np.arange(len(starts))
    values = starts.astype(np.uint16)
    step_count = max(1, min(estimate_step_count(length) // _COMPACTIONS_PER_WALK, 64))
    while len(pending_indices) > _MAX_SCALAR_SHORT_WALKS:
        first_mask, middle_mask, last_mask = masks
        ends = np.zeros_like(values)
        is_pending = np.ones(len(values), bool)
        for _ in range(step_count):
            values = table.take(values ^ first_mask, mode="wrap")
            values = table.take(values ^ middle_mask, mode="wrap")
            values ^= last_mask
            # Branch-free: `ends` follows `values` until they are first in range.
            ends ^= (ends ^ values) * is_pending
            is_pending &= values >= length
        result[pending_indices] = ends
        kept = is_pending.nonzero()[0]
        pending_indices, values = pending_indices.take(kept), values.take(kept)
        masks = masks.take(kept, axis=1)
    lookup = table.data
    walks = zip(pending_indices.tolist(), values.tolist(), *masks.tolist())
    for index, value, first_mask, middle_mask, last_mask in walks:
        while True:
            value = lookup[lookup[value ^ first_mask] ^ middle_mask] ^ last_mask
            if value < length:
                break
        result[index] = value
    return result


@functools.cache
def _make_double_round_table() -> Array:
    """Returns two rounds with zero keys, for each value of the smallest block."""
    table = _encrypt(np.arange(_MIN_BLOCK_SIZE), _MIN_HALF_BITS, [0, 0])
    return table.astype(np.uint16)


def _make_key_masks(seeds: Array) -> Array:
    """Returns uint16 `[3, seeds]`: the XORs before, between and after double rounds.

    Round keys enter only by XOR, so one table serves every seed.
    """
    keys = np.array(_generate_round_keys.__wrapped__(seeds)) % 2**_MIN_HALF_BITS
    high_keys, low_keys = keys[::2] << _MIN_HALF_BITS, keys[1::2]
    return np.array([high_keys[0], low_keys[0] | high_keys[1], low_keys[1]], np.uint16)


def _encrypt(values: Any, half_bits: int, keys: list[int]) -> Any:
    """Encrypts an array, or one Python integer, in blocks of `2 * half_bits` bits."""
    round_function: Any = functools.partial(_apply_round_function, bits=half_bits)
    if half_bits <= _MAX_TABLE_BITS:
        table = _make_round_table(half_bits)
        round_function = table.item if isinstance(values, int) else table.take
    mask = 2**half_bits - 1
    high = (values >> half_bits) & mask
    low = values & mask
    for key in keys:
        high ^= round_function(low)
        high ^= key & mask
        high, low = low, high
    high <<= half_bits
    high |= low
    return high


def _apply_round_function(half: Array, bits: int) -> Array:
    def rotate_left(shift: int) -> Array:
        return ((half << shift) | (half >> (bits - shift))) & (2**bits - 1)

    return (rotate_left(1) & rotate_left(8)) ^ rotate_left(2)


@functools.cache
def _make_round_table(bits: int) -> Array:
    return _apply_round_function(np.arange(2**bits), bits)


@functools.lru_cache(maxsize=4096)
def _generate_round_keys(seed: Any) -> list[Any]:
    """Returns the four words of C++'s `std::seed_seq{seed}`, for an int or an array."""
    keys = [0x8B8B8B8B] * 4
    for k, addend in enumerate((1, 1 + seed, 2, 3)):
        mixed = keys[k] ^ keys[(k + 1) % 4] ^ keys[k - 1]
        product = 1664525 * (mixed ^ (mixed >> 27)) % SEED_MODULUS
        keys[k] = (product + addend) % SEED_MODULUS
        keys[(k + 1) % 4] = (keys[(k + 1) % 4] + product) % SEED_MODULUS
        keys[(k + 2) % 4] = (keys[(k + 2) % 4] + keys[k]) % SEED_MODULUS
    for k in range(4):
        mixed = (keys[k] + keys[(k + 1) % 4] + keys[k - 1]) % SEED_MODULUS
        product = 1566083941 * (mixed ^ (mixed >> 27)) % SEED_MODULUS
        keys[k] = (product - k) % SEED_MODULUS
        keys[(k + 1) % 4] ^= product
        keys[(k + 2) % 4] ^= keys[k]
    return keys
