"""Fixed tile sizes by GPU generation, so that a first call compiles once and never autotunes.

The tests compile each entry and check it against its cards' shared memory.
"""

from functools import cache
from typing import Literal, NamedTuple

import torch

# hopper: 227 KiB of shared memory a block (H100, H200, B200). ampere: 163 KiB (A100).
# small: 99 KiB (RTX 30 to 50, A10, L4, L40). turing: 64 KiB (T4, RTX 20), and any card that is not NVIDIA's.
Generation = Literal["hopper", "ampere", "small", "turing"]


class Tile(NamedTuple):
    rows: int
    columns: int  # vocabulary entries, or keys
    warps: int
    stages: int
    depth: int = 0  # along the hidden width


_VOCABULARY = {
    "hopper": Tile(128, 256, warps=8, stages=3, depth=64),
    "ampere": Tile(128, 256, warps=8, stages=3, depth=64),
    "small": Tile(128, 128, warps=8, stages=3, depth=32),
    "turing": Tile(64, 64, warps=4, stages=2, depth=32),
}
# By the largest head size that each serves.
_ATTENTION = {
    "hopper": {64: Tile(128, 64, 8, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 4, 2)},
    "ampere": {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 8, 2)},
    "small": {64: Tile(128, 64, 4, 3), 128: Tile(64, 32, 4, 3), 256: Tile(32, 32, 4, 2)},
    "turing": {64: Tile(32, 32, 4, 1), 128: Tile(32, 16, 4, 1), 256: Tile(16, 16, 4, 1)},
}


@cache
def generation(device: torch.device) -> Generation:
    if device.type != "cuda":
        return "hopper"  # the interpreter is quickest with the largest tiles
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or major < 8:
        return "turing"
    if major in (9, 10):
        return "hopper"
    return "ampere" if (major, minor) == (8, 0) else "small"


def _without_tensor_cores(like: torch.Tensor) -> bool:
    return like.dtype == torch.float32 or generation(like.device) == "turing"


def choice_depth(hidden: torch.Tensor) -> int:
    return 64 if _without_tensor_cores(hidden) else 256


def vocabulary_tile(hidden: torch.Tensor) -> Tile:
    if _without_tensor_cores(hidden) or hidden.shape[1] % 16:  # unaligned loads spill a large tile's registers
        return _VOCABULARY["turing"]
    if len(hidden) <= 64:  # bound by reading the weights: narrower tiles make enough blocks for every core
        return Tile(64, 128, warps=4, stages=4, depth=64)
    return _VOCABULARY[generation(hidden.device)]


def attention_tile(query: torch.Tensor, head_size: int) -> Tile:
    tiles = _ATTENTION["turing" if _without_tensor_cores(query) else generation(query.device)]
    return next(tile for largest, tile in tiles.items() if head_size <= largest)
