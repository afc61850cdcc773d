"""From a parent's elements to batches, with a resumable position."""
