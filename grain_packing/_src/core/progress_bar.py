"""The progress bar of long operations."""

from typing import Any

import tqdm


def make_progress_bar(label: str, total: int, unit: str, *, delay: float = 0) -> Any:
    """Returns a `tqdm` bar that appears after `delay` seconds, on a terminal only."""
    return tqdm.tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=total >= 1000,
        delay=delay,
        disable=None,
    )
