"""Tile sizes: fixed for each GPU generation, or those that `mmlu-fast doctor --tune` found best on this card.

A run never autotunes them. The tests compile each default for its cards, and read the code that comes out.
"""

import json
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.errors import warn
from mmlu_fast.kernels import backends

# hopper (H100, H200) and blackwell (B200): 227 KiB of shared memory a block. ampere: 163 KiB (A100).
# small: 99 KiB (RTX 30 to 50, A10, L4, L40). least: 64 KiB (T4, any card that is not NVIDIA's), and all float32.
Generation = Literal["blackwell", "hopper", "ampere", "small", "least"]


class Tile(NamedTuple):
    rows: int = 0
    columns: int = 0  # vocabulary entries, keys, or a block's values
    warps: int = 4
    stages: int = 3
    block_k: int = 0  # along the hidden size
    registers: int = 0  # the most for a thread, where the compiler would take more than it needs


_ANY_CARD = {
    "choice_softmax": Tile(block_k=256),
    # Bound by reading the weights: narrow tiles make enough blocks for every core.
    "vocabulary, few rows": Tile(64, 128, 4, 4, block_k=64),
    "rms_norm": Tile(columns=2048),
    "rotary": Tile(columns=2048),
    "gated_activation": Tile(columns=2048),
    "dequantise": Tile(rows=32, columns=128, warps=8),
}
# Attention's go by the largest head size that each serves, and its block_k is the most values that a program sums.
# The delta rule's rows are a chunk's tokens, and its columns a program's values.
DEFAULTS: dict[Generation, dict[str, Tile]] = {
    "hopper": _ANY_CARD
    | {
        "vocabulary": Tile(128, 256, 8, 3, block_k=64),
        "vocabulary, two heads": Tile(128, 64, 8, 3, block_k=64),
        "backward": Tile(128, 256, 8, 3, block_k=64),
        "backward, two heads": Tile(128, 64, 8, 3, block_k=64),
        "attention, 64": Tile(128, 64, 8, 3, registers=128),
        "attention, 128": Tile(128, 64, 8, 3),
        "attention, 256": Tile(128, 32, 8, 3),
        "attention, 512": Tile(128, 16, 8, 3, block_k=256),
        "experts": Tile(128, 256, 8, 4, block_k=64),
        "delta rule": Tile(32, 64, 4, 3),
    },
    "ampere": _ANY_CARD
    | {
        "vocabulary": Tile(128, 128, 8, 3, block_k=32),
        "vocabulary, two heads": Tile(128, 64, 8, 3, block_k=32),
        "backward": Tile(128, 128, 8, 3, block_k=32),
        "backward, two heads": Tile(128, 64, 8, 3, block_k=32),
        "attention, 64": Tile(128, 64, 4, 3),
        "attention, 128": Tile(128, 64, 8, 3),
        "attention, 256": Tile(64, 32, 8, 3),
        "attention, 512": Tile(64, 16, 8, 3, block_k=256),
        "experts": Tile(128, 128, 8, 3, block_k=64),
        "delta rule": Tile(32, 32, 4, 3),
    },
    "small": _ANY_CARD
    | {
        "vocabulary": Tile(128, 128, 8, 3, block_k=32),
        "vocabulary, two heads": Tile(128, 64, 8, 3, block_k=32),
        "backward": Tile(128, 128, 8, 3, block_k=32),
        "backward, two heads": Tile(128, 64, 8, 3, block_k=32),
        "attention, 64": Tile(64, 64, 4, 3),
        "attention, 128": Tile(128, 32, 8, 3),
        "attention, 256": Tile(64, 16, 4, 3),
        "attention, 512": Tile(32, 16, 4, 3, block_k=256),
        "experts": Tile(128, 128, 8, 3, block_k=32),
        "delta rule": Tile(32, 32, 4, 3),
    },
    "least": _ANY_CARD
    | {
        "choice_softmax": Tile(block_k=64),
        "vocabulary": Tile(64, 64, 4, 2, block_k=32),
        "vocabulary, few rows": Tile(64, 64, 4, 2, block_k=32),
        "vocabulary, two heads": Tile(64, 32, 4, 2, block_k=32),
        "backward": Tile(64, 64, 4, 2, block_k=32),
        "backward, two heads": Tile(64, 32, 4, 2, block_k=32),
        "attention, 64": Tile(32, 32, 4, 1),
        "attention, 128": Tile(32, 16, 4, 1),
        "attention, 256": Tile(16, 16, 4, 1),
        "attention, 512": Tile(16, 16, 4, 1, block_k=128),
        "experts": Tile(64, 64, 4, 2, block_k=32),
        "delta rule": Tile(32, 32, 4, 1),
    },
}
# Compiled for sm_100, Hopper's tile for the backward pass spills registers.
DEFAULTS["blackwell"] = DEFAULTS["hopper"] | {"backward": Tile(128, 128, 8, 3, block_k=64)}
FEW_ROWS = 64


@cache
def generation(device: torch.device) -> Generation:
    if device.type != "cuda":
        return "hopper"  # the interpreter is quickest with the largest tiles
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or major < 8:
        return "least"
    if major in (9, 10):
        return "hopper" if major == 9 else "blackwell"
    return "ampere" if (major, minor) == (8, 0) else "small"


def before_ampere(device: torch.device) -> bool:
    """Triton uses no tensor cores on such a card, where cuBLAS and SDPA do."""
    return generation(device) == "least" and not torch.version.hip


def tile(name: str, like: Tensor) -> Tile:
    return DEFAULTS["least"][name] if like.dtype == torch.float32 else tiles(like.device)[name]


def vocabulary_tile(operands: Sequence[Tensor], backward: bool = False) -> Tile:
    """For the hidden states and weight of one head, or of two."""
    hidden, name = operands[0], "backward" if backward else "vocabulary"
    if len(operands) > 2:
        name += ", two heads"
    if any(x.shape[1] % 16 or x.dtype != hidden.dtype for x in operands):  # either spills a large tile's registers
        return DEFAULTS["least"][name]
    if name == "vocabulary" and len(hidden) <= FEW_ROWS:
        name += ", few rows"
    return tile(name, hidden)


def attention_tile(query: Tensor, head_size: int) -> Tile:
    return tile(f"attention, {backends.power_of_two(head_size, 64)}", query)


def experts_tile(weight: Tensor) -> Tile:
    """For stacked weights. Sizes that rule out wide loads would spill a large tile's registers."""
    aligned = all(size % 16 == 0 for size in weight.shape[1:])
    return tile("experts", weight) if aligned else DEFAULTS["least"]["experts"]


def delta_rule_tile(inputs: Tensor, key_size: int) -> Tile:
    return tile("delta rule", inputs) if key_size <= 128 else DEFAULTS["least"]["delta rule"]


@cache
def tiles(device: torch.device) -> dict[str, Tile]:
    """Those in force on a device, for 16-bit values."""
    found = dict(DEFAULTS[generation(device)])
    if device.type == "cuda" and (path := tuned_file(device)).exists():
        try:
            found |= {name: Tile(*map(int, sizes)) for name, sizes in json.loads(path.read_bytes()).items()}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            warn(f"{path} cannot be read ({error}), so the default tiles are used. Run `mmlu-fast doctor --tune` again")
    return found


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mmlu_fast")


def tuned_file(device: torch.device) -> Path:
    card = "-".join(torch.cuda.get_device_name(device).replace("/", " ").split())
    return cache_folder() / f"tiles-{card}-triton-{getattr(backends.triton, '__version__', 'none')}.json"
