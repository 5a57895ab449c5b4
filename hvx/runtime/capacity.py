"""Choose batch sizes from the GPU's free memory."""

import torch

# Crops in one network call. More are no faster, so all GPUs that fit them give the same masks.
MAX_BATCH_SIZE = 32
# GPU memory for each crop, including its level sets and full-size masks.
_CROP_BYTES = 192 << 20
_MAX_CLIPS, _CLIP_BYTES = 8, 2 << 30


def choose_batch_size(device: torch.device) -> int:
    """Return a power of two, so that small changes in free memory seldom change it."""
    if device.type != "cuda":
        return MAX_BATCH_SIZE
    capacity = min(max(_get_free_bytes(device) // _CROP_BYTES, 1), MAX_BATCH_SIZE)
    return 1 << (capacity.bit_length() - 1)


def choose_clip_concurrency(device: torch.device) -> int:
    """Return how many short clips to track concurrently. Only a GPU benefits."""
    if device.type != "cuda":
        return 1
    return min(max(_get_free_bytes(device) // _CLIP_BYTES, 1), _MAX_CLIPS)


def _get_free_bytes(device: torch.device) -> int:
    """Count memory that torch has reserved but not allocated as free."""
    unallocated = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unallocated
