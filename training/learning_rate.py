"""The learning rate schedule of both shipped networks."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def create_warmup_decay_schedule(optimizer: Optimizer, steps: int) -> LambdaLR:
    """Warm up linearly over 50 steps, then decay linearly to 0.01 at `steps`."""
    return LambdaLR(optimizer, lambda step: min(step / 50, 1.01 - step / steps))
