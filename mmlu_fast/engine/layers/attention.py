"""Our attention as transformers calls it: over a pack, and the KV cache that the pack before it left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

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


class _MaskUsed(Unsupported, AttributeError):
    def __init__(self) -> None:
        super().__init__("it works on its attention mask itself")


@dataclass(frozen=True)
class MaskRule:
    """Stands in for the mask that the model asked for."""

    window: int | None
    causal: bool  # apart from the window

    def __getitem__(self, index: tuple[Any, ...]) -> "MaskRule":
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise _MaskUsed
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskUsed

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _MaskUsed


@dataclass
class PackAttention:
    """The attention of one block over one pack."""

    pack: Pack
    cache: KVCache
    isolate: bool = False  # keep a NaN within its own branch, at the price of a few more passes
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
        layout = pack.scored_layout if scored_only else pack.layout
        if not self.isolate:
            return tree_attention(query, key, value, layout, **options._asdict())
        # Attention multiplies what is hidden by 0, which leaves a NaN. So it is taken out, and put back below its key.
        broken = ~(key.isfinite().all(2) & value.isfinite().all(2)).all(1)
        below = (layout.subtree_end * broken).cummax(0).values[layout.query_rows] > layout.query_rows
        q, k, v = (x.nan_to_num(0, 0, 0) for x in (query, key, value))
        output = tree_attention(q, k, v, layout, **options._asdict())
        return output.masked_fill(below[:, None, None] | ~query.isfinite().all(2, keepdim=True), torch.nan)


class _Call(NamedTuple):
    longest: int
    applies_softcap: bool
    attention: PackAttention | None


# Not every model passes extra arguments down to its attention, so they travel beside the call.
_CALL: ContextVar[_Call] = ContextVar("mmlu_fast_call")


@contextmanager
def serving(longest: int, applies_softcap: bool, attention: PackAttention | None) -> Iterator[None]:
    token = _CALL.set(_Call(longest, applies_softcap, attention))
    try:
        yield
    finally:
        _CALL.reset(token)


def _describe_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    """Read the mask's rule at the run's full length: some models state their window nowhere else."""
    longest = _CALL.get().longest
    keys = torch.arange(longest, device="cpu")[None]
    queries, zero = keys.new_tensor([0, 1, longest // 3, longest // 2, longest - 2, longest - 1])[:, None], keys[:, :1]
    visible = mask_function(zero, zero, queries, keys).expand(len(queries), longest)
    window = int(visible[-1].sum())
    causal = torch.equal(visible, (keys <= queries) & (queries - keys < window))
    return MaskRule(window if window < longest else None, causal)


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
    for name, argument in others.items():
        if name not in _BYSTANDERS and not (argument is None or (isinstance(argument, int | float) and not argument)):
            raise Unsupported(f"its attention takes an argument that the tree does not know, {name}")
    rule = MaskRule(sliding_window, True) if attention_mask is None else attention_mask
    if not isinstance(rule, MaskRule) or not rule.causal or is_causal is False:
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    if max(query.shape[-1], value.shape[-1]) > MAX_HEAD_SIZE:
        raise Unsupported(f"its attention heads are larger than {MAX_HEAD_SIZE}")
    options = AttentionOptions(scaling, rule.window, softcap if softcap and call.applies_softcap else None, s_aux)
    heads = [x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value)]
    return call.attention.attend(heads[0], heads[1], heads[2], options)[None], None


AttentionInterface.register(TREE_ATTENTION, _attention)
AttentionMaskInterface.register(TREE_ATTENTION, _describe_mask)
