"""A few of a run's own scores against the model's own `forward`, end to end.

The self-check sees a short probe, a layer at a time. This sees the longest prompt whole, with every kernel, cache
and head that scored it. A run's scores are held back until it has passed.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmlu_fast.engine.layers.head import OwnHead
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.packing.scores import LOGPROBS, PROBS
from mmlu_fast.engine.paths.plain import PlainPath
from mmlu_fast.engine.runtime.failures import Disagreement, is_out_of_memory, trial
from mmlu_fast.engine.runtime.tolerances import rounding
from mmlu_fast.engine.waves import ExecutionPath
from mmlu_fast.errors import warn

_MOST_SEQUENCES = 3
_MOST_TOKENS = 9000  # a 150th of the whole test's tree
_MOST_READS = 8  # the last of a sequence


class AuditFailed(Disagreement):
    may_be_our_kernels = True


class Audit:
    def __init__(self, path: ExecutionPath, requests: Requests, sequences: np.ndarray, affordable: int) -> None:
        """The longest sequence that fits in memory, and as many of its neighbours as `affordable` tokens allow."""
        self._path, self._requests, lengths = path, requests, requests.input_lengths
        self.sequences: list[int] = []
        if len(fitting := sequences[lengths[sequences] <= path.weights.plan.audit_length]):
            first = requests.sorted_from(fitting, fitting[lengths[fitting].argmax()])[:_MOST_SEQUENCES]
            count = lengths[first].cumsum().searchsorted(min(affordable, _MOST_TOKENS), side="right")
            self.sequences = first[: max(count, 1)].tolist()
        self.longest = int(lengths[self.sequences].max(initial=0))
        self.when_passed: Callable[[], None] = lambda: None
        self._reads = {s: requests.scored_positions(np.array([s]))[-_MOST_READS:] for s in self.sequences}
        self._ours: dict[int, np.ndarray | None] = {int(read): None for own in self._reads.values() for read in own}

    def passes(self, reads: np.ndarray, scores: np.ndarray) -> bool:
        """Take in scores. False while some that it needs are still to come; it raises if they are wrong."""
        for at in np.flatnonzero(np.isin(reads, list(self._ours))):
            self._ours[int(reads[at])] = scores[at]
        if any(found is None for found in self._ours.values()):
            return False
        try:
            with trial("running its own forward"):
                for sequence in self.sequences:
                    self._compare(sequence)
            self.when_passed()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            warn("the scores were not audited, since the model's own forward ran out of memory on a whole prompt")
        return True

    def _compare(self, sequence: int) -> None:
        requests, reads = self._requests, self._reads[sequence]
        logits, targets = self._own_logits(sequence), requests.targets[reads]
        own = OwnHead(None, "").score(logits, targets, requests.wanted).cpu().numpy()
        ours = np.array([self._ours[read] for read in reads.tolist()])
        with np.errstate(invalid="ignore"):
            by_probs = np.log((ours[:, PROBS] + 1e-6) / (own[:, PROBS] + 1e-6)) * requests.wanted.probs
            by_logprobs = (ours[:, LOGPROBS] - own[:, LOGPROBS]) * requests.wanted.logprobs
        error = np.abs([by_probs, by_logprobs])[:, targets >= 0].max()
        if not np.isfinite(error):  # which is reported for the question that it comes from
            return
        table = logits.log_softmax(1)
        watched = torch.cat([table.topk(min(32, table.shape[1])).indices.cpu(), torch.from_numpy(targets.clip(0))], 1)
        size = float(logits.gather(1, watched := watched.to(logits.device)).abs().max())
        allowed, moved = max(1e-3, 2 * rounding(self._path.model.precision) * size), 0.0
        # Some models magnify rounding. See how far this one moves when its embeddings move by as much.
        for seed in range(3):
            if error <= allowed + 2 * moved:
                return
            nudged = self._own_logits(sequence, seed).log_softmax(1)
            moved = max(moved, float((nudged - table).gather(1, watched).abs().max()))
        if error > allowed + 2 * moved:
            label = requests.queries[requests.query_of[sequence]].label
            raise AuditFailed(f"on {label} it is {error:.2g} away from the model's own forward, in log-probability")

    def _own_logits(self, sequence: int, seed: int | None = None) -> Tensor:
        model, requests, count = self._path.model, self._requests, len(self._reads[sequence])

        def nudge(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed or 0), device="cpu")
            return (output * (1 + rounding(model.precision) / 2 * noise.to(output.device))).to(output.dtype)

        own = PlainPath(self._path.weights, requests.sequence(sequence), alone=True)
        with ExitStack() as hooks:
            for module in model.base.modules() if seed is not None else ():
                if module is model.embedding or isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(nudge))
            forward = own.batch([requests.sequence(sequence)], [requests.source(sequence)]).output
            return OwnHead(self._path.head.module, "").take(forward, lambda states: states[0, -count:]).float()
