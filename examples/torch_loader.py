"""Adapts global batches to torchdata's `StatefulDataLoader`. Copy it into your job."""

import torch

IGNORE_INDEX = -100


def to_torch_batch(batch):
    """Returns tensors, with int64 `targets` that are -100 wherever there is no loss."""
    tensors = {key: torch.tensor(values) for key, values in batch.items()}
    is_ignored = tensors["inputs_segment_ids"] == 0
    if "loss_mask" in tensors:
        is_ignored |= tensors["loss_mask"] == 0
    tensors["inputs"] = tensors["inputs"].long()
    tensors["targets"] = tensors["targets"].long().masked_fill(is_ignored, IGNORE_INDEX)
    return tensors


class TorchBatches(torch.utils.data.IterableDataset):
    """Wraps a `GlobalBatchIterDataset` that yields NumPy arrays."""

    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        worker_info = torch.utils.data.get_worker_info()
        if worker_info is not None:
            raise ValueError(
                f"num_workers is {worker_info.num_workers}, but each worker would "
                "yield every batch. Pass num_workers=0: GlobalBatchIterDataset "
                "prefetches by itself."
            )
        return _TorchBatchIterator(iter(self._batches))


class _TorchBatchIterator:
    def __init__(self, iterator):
        self._iterator = iterator

    def __iter__(self):
        return self

    def __next__(self):
        return to_torch_batch(next(self._iterator))

    def state_dict(self):
        return self._iterator.get_state()

    def load_state_dict(self, state):
        self._iterator.set_state(state)
