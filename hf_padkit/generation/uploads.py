"""Moves a step's small arrays to the device without waiting for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike


def uploaded(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Gives whole numbers as a tensor on `device`. A plain copy to a GPU would wait until the GPU is idle."""
    tensor = torch.from_numpy(np.array(values, dtype=np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
