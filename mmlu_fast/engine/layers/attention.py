"""Our attention as transformers calls it: over a pack, and the KV cache that the pack before it left."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from mmlu_fast.engine.layers.masks import MaskFunction, MaskRule, MaskRules
from mmlu_fast.engine.layers.stand_ins import is_no_selection
from mmlu_fast.engine.packing.packs import Pack
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels.tree_attention import MAX_HEAD_SIZE, tree_attention

TREE_ATTENTION = "mmlu_fast_tree"
# Arguments that reach attention only because the model passes everything on.
_BYSTANDERS = {"position_ids", "use_cache", "cache_position", "return_dict", "logits_to_keep"}

# One block's KV cache: the keys and values on the path to the next pack's first token, or its recurrent states.
# It has an entry for each call of attention that the block makes.
KVCache = dict[int, tuple[Tensor, ...]]


class AttentionOptions(NamedTuple):
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    chunk: int | None = None  # a query sees only the keys in its own chunk of so many positions


@dataclass
class PackAttention:
    """The attention of one block over one pack."""

    pack: Pack
    cache: KVCache
    isolate: bool = False  # keep a NaN within its own branch, at the price of a few more passes
    state_slots: int = 0  # the most that any pack of its tree needs, so that a recurrence allocates its states once
    calls: int = field(default=0, init=False)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        *,
        scored_only: bool = False,
    ) -> Tensor:
        """Each is [tokens, heads, size], for the pack's own tokens."""
        pack = self.pack.on(query.device)
        if self.pack.prefix:
            keys, values = self.cache[self.calls]
            key, value = torch.cat([keys, key]), torch.cat([values, value])
        self.cache[self.calls] = key.index_select(0, pack.cached_keys), value.index_select(0, pack.cached_keys)
        self.calls += 1
        if options.chunk:  # with positions counted in chunks, that is a window of one
            pack, options = self.pack.counted_in(options.chunk).on(query.device), options._replace(window=1)
        layout = pack.scored_layout if scored_only else pack.layout
        attend = partial(
            tree_attention,
            layout=layout,
            scale=options.scale,
            window=options.window,
            softcap=options.softcap,
            sinks=options.sinks,
        )
        if not self.isolate:
            return attend(query, key, value)
        # Attention multiplies what is hidden by 0, which leaves a NaN. So it is taken out, and put back below its key.
        broken = ~(key.isfinite().all(2) & value.isfinite().all(2)).all(1)
        below = (layout.subtree_end * broken).cummax(0).values[layout.query_rows] > layout.query_rows
        output = attend(*(x.nan_to_num(0, 0, 0) for x in (query, key, value)))
        return output.masked_fill(below[:, None, None] | ~query.isfinite().all(2, keepdim=True), torch.nan)


class _Call(NamedTuple):
    masks: MaskRules
    applies_softcap: bool
    attention: PackAttention | None


# Not every model passes extra arguments down to its attention, so they travel beside the call.
_CALL: ContextVar[_Call] = ContextVar("mmlu_fast_call")


@contextmanager
def serving(masks: MaskRules, applies_softcap: bool, attention: PackAttention | None) -> Iterator[None]:
    token = _CALL.set(_Call(masks=masks, applies_softcap=applies_softcap, attention=attention))
    try:
        yield
    finally:
        _CALL.reset(token)


def _describe_mask(*, mask_function: MaskFunction, device: torch.device | str = "cpu", **_: Any) -> MaskRule:
    return _CALL.get().masks.of(mask_function, device)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    call = _CALL.get()
    if call.attention is None:
        raise Unsupported("it attends outside its layers")
    if is_no_selection(others.get("indices")):  # from an indexer's stand-in, so attention is dense
        del others["indices"]
        if isinstance(attention_mask, Tensor) and not attention_mask.numel():
            attention_mask = None
    for name, argument in others.items():
        if name not in _BYSTANDERS and not (argument is None or (isinstance(argument, int | float) and not argument)):
            raise Unsupported(f"its attention takes an argument that the tree does not know, {name}")
    rule = MaskRule(window=sliding_window) if attention_mask is None else attention_mask
    if not isinstance(rule, MaskRule) or not rule.known or is_causal is False:
        raise Unsupported("its attention mask is not a causal one, a sliding window or chunks")
    if max(query.shape[-1], value.shape[-1]) > MAX_HEAD_SIZE:
        raise Unsupported(f"its attention heads are larger than {MAX_HEAD_SIZE}")
    options = AttentionOptions(
        scale=scaling,
        window=rule.window,
        softcap=softcap if softcap and call.applies_softcap else None,
        sinks=s_aux,
        chunk=rule.chunk,
    )
    heads = [x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value)]
    return call.attention.attend(heads[0], heads[1], heads[2], options)[None], None


AttentionInterface.register(TREE_ATTENTION, _attention)
AttentionMaskInterface.register(TREE_ATTENTION, _describe_mask)
