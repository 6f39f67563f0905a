"""Which path runs a model: the fastest that neither its structure nor a check rules out."""

from collections.abc import Sequence

import numpy as np
import torch

from mmlu_fast.engine.layers.delta_net import announce_slow_delta_rule, delta_nets
from mmlu_fast.engine.memory.plan import TREE_PATHS
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import why_no_tree, why_unshared
from mmlu_fast.engine.model.user_hooks import UserHook
from mmlu_fast.engine.paths.batches import BatchPath
from mmlu_fast.engine.paths.cached import CachedPath
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.engine.paths.plain import PlainPath
from mmlu_fast.engine.paths.tree import TreePath
from mmlu_fast.engine.runtime.failures import Disagreement, Unsupported
from mmlu_fast.errors import ModelError, warn

PATHS = ("fused", "tree", "cached", "plain")  # fastest first
_RUNGS = (*PATHS, "own")  # the last is `plain` as the caller's own code would run the model


class Ladder:
    def __init__(
        self,
        structure: LanguageModel,
        device: torch.device,
        fastest: str,
        user_hooks: Sequence[UserHook],
        trusted: bool,
    ) -> None:
        self._device, self._delta_nets = device, delta_nets(structure, device)
        self.rung, self._structure, self._hooks, self._trusted = fastest, structure, user_hooks, trusted
        self._reasons: list[str] = []  # why each faster path was given up
        self._unfused: dict[int, Unsupported] = {}

    @property
    def name(self) -> str:
        return "plain" if self.rung == "own" else "tree" if self.rung == "fused" and self._unfused else self.rung

    @property
    def reason(self) -> str:
        reasons, depth = list(dict.fromkeys(self._reasons)), len(self._structure.layers or ())
        if self._unfused:
            index, why = next(iter(self._unfused.items()))
            fused = depth - len(self._unfused)
            reasons.append(f"{fused} of {depth} layers are fused, but not layer {index}: {why}" if fused else str(why))
        return "; ".join(reasons)

    def rule_out(self, longest: int) -> None:
        """Step down as far as can be told without running the model."""
        if self._structure.bare is not None:
            self._go_to("own", Unsupported("it is not a transformers model"))
        for code in self._hooks:
            if not self._trusted:
                self._go_to("own", Unsupported(f"it has {code.description}"))
            elif code.module is None:
                self._go_to("cached" if code.replaces_attention else "tree", Unsupported(f"it has {code.description}"))
        if reason := why_unshared(self._structure, longest):
            self._go_to("plain", Unsupported(reason))
        try:
            if self.rung in TREE_PATHS and (
                reason := why_no_tree(self._structure, follows_state=bool(self._delta_nets))
            ):
                raise Unsupported(reason)
        except Unsupported as unsupported:
            self._go_to("cached", unsupported)

    def leave_the_tree(self) -> None:
        """For generating, which goes on from the model's own cache."""
        if self._structure.bare is not None:
            raise ModelError("only a transformers model can generate; use a protocol that scores the choices")
        self._go_to("cached", Unsupported("it generates"))

    def assume_alike(self, first_alike: Sequence[int]) -> None:
        """Take each layer to be fused or not as the first of its kind was."""
        self._unfused = {i: self._unfused[first] for i, first in enumerate(first_alike) if first in self._unfused}

    def announce(self) -> None:
        announce_slow_delta_rule(self._structure, self._device)
        if self._hooks and not self._trusted and self._structure.bare is None:
            more = f" and {len(self._hooks) - 1} more" if len(self._hooks) > 1 else ""
            warn(
                f"the model has {self._hooks[0].description}{more}. Such code may depend on a token's row, so "
                "prompts run whole and one at a time, as in your own forward, which is many times slower. If it "
                "treats every token alike, pass trust_hooks=True"
            )

    def start(self, weights: Weights, probe: np.ndarray, longest: int, known: Findings | None) -> TreePath | BatchPath:
        """The current rung's path, checked on the probe unless the findings are `known`."""
        if self.rung in TREE_PATHS:
            path = TreePath(weights, probe, longest, known, fuse=self.rung == "fused")
            self._unfused = path.why_unfused
            return path
        if self.rung == "cached":
            return CachedPath(weights, probe, known)
        return PlainPath(weights, probe, known, alone=self.rung == "own")

    def step_down(self, reason: Unsupported, *, may_be_the_fusing: bool = False) -> None:
        if self.rung == "own":
            raise ModelError(f"the model cannot be scored: {reason}") from reason
        if self.rung not in TREE_PATHS:
            lower = _RUNGS[_RUNGS.index(self.rung) + 1]
        elif may_be_the_fusing and self.rung == "fused" and len(self._unfused) < len(self._structure.layers or ()):
            lower = "tree"
        else:  # after a disagreement, whatever joins its tokens is unknown, so no cache is trusted to hold it
            lower = "plain" if isinstance(reason, Disagreement) else "cached"
        self._go_to(lower, reason)

    def _go_to(self, rung: str, reason: Unsupported) -> None:
        if _RUNGS.index(rung) > _RUNGS.index(self.rung):
            given_up = {"tree": "fused", "own": "batched plain"}.get(
                rung, "tree" if self.rung == "fused" else self.rung
            )
            reason.announce(f"the {given_up} path")
            self.rung, self._unfused = rung, {}
            self._reasons.append(str(reason))
