"""From a model's last hidden states to the scores at the scored positions."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.linear import is_plain
from mmlu_fast.engine.model.language_model import LanguageModel, replaced_forward
from mmlu_fast.engine.packing.scores import GREEDY, LOGPROBS, PROBS
from mmlu_fast.engine.runtime.failures import Unsupported, trial
from mmlu_fast.kernels.backends import upload
from mmlu_fast.kernels.choice_softmax import choice_softmax
from mmlu_fast.kernels.head import transform_logits
from mmlu_fast.kernels.token_logprobs import scan_vocabulary
from mmlu_fast.queries import Wanted
from mmlu_fast.tolerances import SAME_LOGITS, rounding, same_logit_transform

Forward = Callable[[], Any]  # runs the model and returns its output
Select = Callable[[Tensor], Tensor]  # [batch, tokens, hidden size] to the [positions, hidden size] that are scored


class HeadWeights(Protocol):
    def head_rows(self, ids: np.ndarray) -> tuple[Tensor, Tensor | None, np.ndarray]:
        """A weight and bias that hold these tokens' rows, and the ids as they count in those."""

    def head_slices(self) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        """The whole head: each slice's first token, weight and bias."""

    def whole_head(self) -> tuple[Any, Tensor | None]:
        """Its weight where that lies, as a tensor or as it is stored, and its bias."""


@dataclass(frozen=True)
class ResidentHead:
    module: nn.Linear

    def head_rows(self, ids: np.ndarray) -> tuple[Tensor, Tensor | None, np.ndarray]:
        return self.module.weight, self.module.bias, ids

    def head_slices(self) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        yield 0, self.module.weight, self.module.bias

    def whole_head(self) -> tuple[Any, Tensor | None]:
        return self.module.weight, self.module.bias


class _Reached(Exception):
    pass


@dataclass(frozen=True)
class FusedHead:
    """A linear head followed by at most a scale and a cap: the kernels stand in for it."""

    module: nn.Linear
    weights: HeadWeights
    scale: float
    softcap: float | None
    most_positions = 2**30

    def take(self, forward: Forward, select: Select) -> Tensor:
        """Run the model as far as its head, and return the hidden states that are scored."""
        taken = []

        def stop(states: Tensor) -> None:
            taken.append(select(states))
            raise _Reached

        with suppress(_Reached), replaced_forward(self.module, stop):
            forward()
        return taken[0].to(self.module.weight)

    def score(self, states: Tensor, targets: np.ndarray, wanted: Wanted) -> Tensor:
        """float32 [positions, 3, columns]: each target's probability, log-probability and whether it is greedy."""
        scores = torch.zeros((len(targets), 3, targets.shape[1]), dtype=torch.float32, device=states.device)
        if (targets == targets[0]).all():
            targets = targets[0]
        transform: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap}
        if wanted.probs:
            weight, bias, ids = self.weights.head_rows(targets)
            scores[:, PROBS] = choice_softmax(states, weight, upload(ids, states.device), bias=bias, **transform)
        if not wanted.logprobs:
            return scores

        tokens = upload(targets, states.device)
        logits = torch.full_like(scores[:, LOGPROBS], -math.inf)
        lse, top_logit = logits[:, 0].clone(), logits[:, 0].clone()
        top_id = torch.zeros_like(top_logit, dtype=torch.int64)
        for first, weight, bias in self.weights.head_slices():
            here = torch.where((tokens >= first) & (tokens < first + len(weight)), tokens - first, -1)
            scan = scan_vocabulary(states, weight, here, bias=bias, argmax=wanted.greedy, **transform)
            logits = torch.maximum(logits, scan.logprobs + scan.lse[:, None])
            lse = torch.logaddexp(lse, scan.lse)
            if scan.top_id is not None:
                top_id = torch.where(scan.top_logit > top_logit, scan.top_id + first, top_id)
                top_logit = torch.maximum(top_logit, scan.top_logit)
            del weight, bias  # a streamed slice is freed before the next is read
        scores[:, LOGPROBS] = logits - lse[:, None]
        if wanted.greedy:
            scores[:, GREEDY] = tokens == top_id[:, None]
        return scores


@dataclass(frozen=True)
class ModelHead:
    """Any other head (quantised, adapted, oddly transformed): the model's own logits, at the scored rows."""

    module: nn.Module | None  # None where the model never calls one, and makes logits for every row
    reason: str
    most_positions = 256

    def take(self, forward: Forward, select: Select) -> Tensor:
        if self.module is None:
            return select(forward().logits)
        with self.module.register_forward_pre_hook(lambda _, args: (select(args[0])[None], *args[1:]), prepend=True):
            return forward().logits[0]

    def score(self, logits: Tensor, targets: np.ndarray, wanted: Wanted) -> Tensor:
        tokens, logits = upload(targets, logits.device), logits.float()
        chosen = logits.gather(1, tokens.clamp(min=0)).masked_fill(tokens < 0, -math.inf)
        logprobs = chosen - logits.logsumexp(1, keepdim=True)
        return torch.stack([chosen.softmax(1), logprobs, tokens == logits.argmax(1, keepdim=True)], dim=1)


Head = FusedHead | ModelHead


class HeadInput(NamedTuple):
    positions: np.ndarray
    rows: Tensor  # what `take` gave for them


def find_head(model: LanguageModel, forward: Forward, streamed: HeadWeights | None = None) -> Head:
    """`forward` runs the model on a few tokens. What follows the head is learnt by trying it."""
    module = model.base.get_output_embeddings()
    try:
        with trial("giving its head known values"):
            if type(module) is not nn.Linear or not is_plain(module.weight):
                raise Unsupported(f"its head is a {type(module).__name__}, or its weights are not plain floats")
            head = FusedHead(module, streamed or ResidentHead(module), *_learn_transform(module, forward))
            if streamed is None:
                _check_head(head, forward)
            return head
    except Unsupported as reason:
        reason.announce("the fused head")
        with suppress(Unsupported), trial("selecting rows at its head"):
            model_head = ModelHead(module, str(reason))
            if streamed is not None or model_head.take(forward, lambda states: states[0, -1:].repeat(5, 1)).shape[
                :-1
            ] == (5,):
                return model_head
        return ModelHead(None, str(reason))


def _learn_transform(module: nn.Linear, forward: Forward) -> tuple[float, float | None]:
    small, large, vocabulary = 2.0**-6, 2.0**14, module.out_features
    ramp = (torch.arange(vocabulary, dtype=torch.float32, device="cpu") * 37 % 513 - 256) / 4
    known = torch.stack([torch.full_like(ramp, small), torch.full_like(ramp, large), ramp])[None]
    with replaced_forward(module, lambda states: known.to(states.device, copy=True)):
        logits = forward().logits.float().cpu()
    if logits.shape == known.shape:
        at_small, at_large = logits[0, :2, 0].tolist()
        softcap = None if math.isclose(at_large / large, at_small / small, rel_tol=1e-5) else abs(at_large)
        scale = (softcap * math.atanh(at_small / softcap) if softcap else at_small) / small
        if same_logit_transform(logits, transform_logits(known, None, scale, softcap)):
            return scale, softcap
    raise Unsupported("it does more to its logits than scale and cap them")


def _check_head(head: FusedHead, forward: Forward) -> None:
    given: list[Tensor] = []

    def last_row(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        given.append(args[0][:1, -1:])
        return given[0]

    with head.module.register_forward_pre_hook(last_row):
        expected = forward().logits[0, 0].float()
    weight, bias = head.module.weight, head.module.bias
    raw_logits = nn.functional.linear(given[0][0, 0].to(weight), weight, bias).float()
    ours = transform_logits(raw_logits, None, head.scale, head.softcap).to(expected.device)
    if (ours - expected).abs().max() > SAME_LOGITS * rounding(weight.dtype) * expected.abs().max():
        raise Unsupported("its head does not give the matmul with its weights")
