"""Stand-ins for the parts of a model's attention that take a pack's rows for one sequence.

- An *indexer* picks the top k keys for each query. In a prompt of at most k tokens it picks them all, so it is not run.
- Llama 4 scales a query by its row plus the length of the KV cache. It is told a length that makes that its position.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmlu_fast.engine.model.language_model import replaced_forward
from mmlu_fast.engine.model.traits import indexers
from mmlu_fast.engine.packing.packs import Pack
from mmlu_fast.engine.runtime.failures import Unsupported

_CACHE_ARGUMENTS = ("cache", "past_key_values")


class AttentionStandIns:
    """Those of one block. Most blocks need none."""

    def __init__(self, block: nn.Module) -> None:
        self.indexers = indexers(block)
        self._scale_by_row = [
            module
            for module in block.modules()
            if vars(module).get("attn_temperature_tuning") and not vars(module).get("use_rope")
        ]

    @contextmanager
    def over(self, pack: Pack, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            for indexer in self.indexers:
                stack.enter_context(replaced_forward(indexer, lambda *_, **__: no_selection(device)))
            for module in self._scale_by_row:
                stack.enter_context(replaced_forward(module, partial(_call_with_positions, module.forward, pack)))
            yield


def no_selection(device: torch.device) -> Tensor:
    """Indices for no queries. The mask that a model makes of them is empty too, and so costs nothing."""
    return torch.empty((1, 0, 1), dtype=torch.int32, device=device)


def is_no_selection(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == (1, 0, 1)


def every_key(tokens: int, device: torch.device) -> Tensor:
    """[1, queries, keys]: what an indexer picks in a single prompt within its top k. The last key fills up each row."""
    keys = torch.arange(tokens, dtype=torch.int32, device=device)
    return torch.minimum(keys, keys[:, None])[None]


class _CacheOfPositions:
    """A KV cache that keeps nothing, and has a length for each row: its position less its number."""

    def __init__(self, positions: Tensor) -> None:
        self._lengths = positions - torch.arange(len(positions), device=positions.device)
        self.was_asked = False

    def get_seq_length(self, *_: Any) -> Tensor:
        self.was_asked = True
        return self._lengths

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _call_with_positions(forward: Any, pack: Pack, /, *args: Any, **kwargs: Any) -> Any:
    hidden_states = args[0] if args else kwargs["hidden_states"]
    cache = _CacheOfPositions(pack.on(hidden_states.device).position_ids[0])
    output = forward(*args, **kwargs | {name: cache for name in _CACHE_ARGUMENTS if name in kwargs})
    if not cache.was_asked:
        raise Unsupported("its attention temperature follows a token's row, not its position")
    return output
