"""Copies between host and device that do not make either wait for the other.

torch.cpu has streams and events that do nothing, so the same code runs without a GPU.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def streams_of(device: torch.device) -> Any:
    return torch.cuda if device.type == "cuda" else torch.cpu


def new_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def mark(device: torch.device, stream: Any = None) -> Any:
    """An event that is reached when the work now queued on the stream is done."""
    event = streams_of(device).Event()
    event.record(stream or streams_of(device).current_stream(device))
    return event


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = mark(tensor.device)

    def ready(self) -> bool:
        return self._arrived.query()

    def result(self) -> np.ndarray:
        self._arrived.synchronize()
        return self._host.numpy()
