"""The audit: a few of a run's real scores against the model's own `forward`, end to end.

The self-check sees a short probe, one step at a time. The audit sees the longest prompt whole, with every kernel, KV
cache and head that scored it. A run's scores are held back until it has passed.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.cpu_matmuls import independent_matmuls
from mmlu_fast.engine.layers.head import ModelHead
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.scores import LOGPROBS, PROBS
from mmlu_fast.engine.paths.plain import PlainPath
from mmlu_fast.engine.runtime.failures import Disagreement, is_out_of_memory, trial
from mmlu_fast.engine.waves import ExecutionPath
from mmlu_fast.errors import warn
from mmlu_fast.tolerances import NUDGE_ALLOWANCE, audit_allowance, rounding

_MOST_SEQUENCES = 3
_MOST_TOKENS = 9000  # a 150th of the whole test's tree
_MOST_POSITIONS = 8  # the last scored positions of a sequence
_TOP_TOKENS = 32  # whose logits, with the targets', show how large a rounding is
_NUDGES = 3


class AuditFailed(Disagreement):
    may_be_our_kernels = True


class Audit:
    def __init__(self, path: ExecutionPath, requests: Requests, sequences: np.ndarray, affordable: int) -> None:
        """Takes the longest of `sequences` that fits in memory, and as many neighbours as `affordable` tokens allow."""
        self._path, self._requests, lengths = path, requests, requests.input_lengths
        self.sequences: list[int] = []
        if len(fitting := sequences[lengths[sequences] <= path.weights.plan.audit_length]):
            nearest = requests.sorted_from(fitting, fitting[lengths[fitting].argmax()])[:_MOST_SEQUENCES]
            count = lengths[nearest].cumsum().searchsorted(min(affordable, _MOST_TOKENS), side="right")
            self.sequences = nearest[: max(count, 1)].tolist()
        self.longest = int(lengths[self.sequences].max(initial=0))
        self.when_passed: Callable[[], None] = lambda: None
        self._positions = {s: requests.scored_positions(np.array([s]))[-_MOST_POSITIONS:] for s in self.sequences}
        self._our_scores: dict[int, np.ndarray | None] = {
            int(position): None for positions in self._positions.values() for position in positions
        }

    def passes(self, positions: np.ndarray, scores: np.ndarray) -> bool:
        """Take in scores. False while some that it needs are still to come; it raises if they are wrong."""
        for at in np.flatnonzero(np.isin(positions, list(self._our_scores))):
            self._our_scores[int(positions[at])] = scores[at]
        if any(found is None for found in self._our_scores.values()):
            return False
        try:
            with trial("running its own forward"):
                compared = [self._compare(sequence) for sequence in self.sequences]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            warn("the scores were not audited, since the model's own forward ran out of memory on a whole prompt")
            return True
        if all(compared):
            self.when_passed()
        return True

    def _compare(self, sequence: int) -> bool:
        """False if neither side is finite, which the run reports for the question that it comes from."""
        requests, positions = self._requests, self._positions[sequence]
        label = requests.queries[requests.query_of[sequence]].label
        logits, targets = self._model_logits(sequence), requests.targets[positions]
        model_scores = ModelHead(None, "").score(logits, targets, requests.wanted).cpu().numpy()
        ours = self._in_log_space(np.array([self._our_scores[position] for position in positions.tolist()]), targets)
        models = self._in_log_space(model_scores, targets)
        if not np.isfinite(ours).all() and not np.isfinite(models).all():
            return False
        if not np.isfinite(ours).all():
            raise AuditFailed(f"on {label} it gives NaN or infinite scores, and the model's own forward does not")
        if not np.isfinite(models).all():
            raise AuditFailed(f"on {label} the model's own forward gives NaN or infinite scores, and it does not")

        error, logprobs = np.abs(ours - models).max(), logits.log_softmax(1)
        top_tokens = logprobs.topk(min(_TOP_TOKENS, logprobs.shape[1])).indices.cpu()
        watched = torch.cat([top_tokens, torch.from_numpy(targets.clip(0))], 1).to(logits.device)
        allowed = audit_allowance(float(logits.gather(1, watched).abs().max()), self._path.model.precision)
        moved = 0.0  # some models magnify rounding: how far this one moves when its embeddings move by a rounding
        for seed in range(_NUDGES):
            if error <= allowed + NUDGE_ALLOWANCE * moved:
                break
            nudged = self._model_logits(sequence, nudge_seed=seed).log_softmax(1)
            moved = max(moved, float((nudged - logprobs).gather(1, watched).abs().max()))
        if error > allowed + NUDGE_ALLOWANCE * moved:
            raise AuditFailed(f"on {label} it is {error:.2g} away from the model's own forward, in log-probability")
        return True

    def _in_log_space(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The scores that the run wants, for the targets that exist."""
        wanted, kinds = self._requests.wanted, []
        if wanted.probs:
            kinds.append(np.log(scores[:, PROBS][targets >= 0] + 1e-6))
        if wanted.logprobs:
            kinds.append(scores[:, LOGPROBS][targets >= 0])
        return np.concatenate(kinds)

    def _model_logits(self, sequence: int, *, nudge_seed: int | None = None) -> Tensor:
        """float32 [positions, vocabulary], from the model's own `forward` on that prompt alone."""
        model, requests, count = self._path.model, self._requests, len(self._positions[sequence])

        def nudge(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(nudge_seed or 0), device="cpu")
            return (output * (1 + rounding(model.precision) / 2 * noise.to(output.device))).to(output.dtype)

        unbatched = PlainPath(self._path.weights, probe=requests.sequence(sequence), unbatched=True)
        with independent_matmuls(model), ExitStack() as hooks:
            for module in model.base.modules() if nudge_seed is not None else ():
                if module is model.embedding or isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(nudge))
            forward = unbatched.batch([requests.sequence(sequence)], [requests.source(sequence)]).output
            return ModelHead(self._path.head.module, "").take(forward, lambda rows: rows[0, -count:]).float()
