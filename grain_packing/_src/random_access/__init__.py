"""From row indices to batches."""
