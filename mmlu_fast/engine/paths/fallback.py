"""The order in which paths are tried: the fastest first, and the next whenever the model rules one out."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from mmlu_fast.engine.layers.delta_net import announce_slow_delta_rule, delta_nets
from mmlu_fast.engine.memory.plan import TREE_PATHS, UNBATCHED
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.traits import longest_dense_prompt, why_no_tree, why_unshared
from mmlu_fast.engine.model.user_hooks import UserHook
from mmlu_fast.engine.paths.cached import CachedPath
from mmlu_fast.engine.paths.findings import Findings
from mmlu_fast.engine.paths.plain import PlainPath
from mmlu_fast.engine.paths.tree import TreePath
from mmlu_fast.engine.runtime.failures import Disagreement, Unsupported
from mmlu_fast.engine.waves import ExecutionPath
from mmlu_fast.errors import ModelError, recorded_warnings, warn

PATHS = ("fused", "tree", "cached", "plain")  # as users name them, fastest first
_SHARING_PATHS = (*TREE_PATHS, "cached")
_ORDER = (*PATHS, UNBATCHED)


class FallbackOrder:
    def __init__(
        self,
        structure: LanguageModel,
        *,
        device: torch.device,
        fastest: str,
        user_hooks: Sequence[UserHook],
        trust_hooks: bool,
    ) -> None:
        self.current = fastest
        self._structure, self._device = structure, device
        self._hooks, self._trust_hooks = user_hooks, trust_hooks
        self._has_started = False
        self._why_unshared: str | None = None  # unless the caller chose that
        self._reasons: list[str] = []  # why each faster path was given up
        self._why_unfused: dict[int, Unsupported] = {}  # by block; the path fills it in as it checks them

    @property
    def name(self) -> str:
        """What a result reports. A run is `fused` only if every block is."""
        if self.current == UNBATCHED:
            return "plain"
        return "tree" if self._why_unfused else self.current

    @property
    def reason(self) -> str:
        """Why no faster path is taken."""
        reasons = list(dict.fromkeys(self._reasons))
        if self._why_unfused:
            depth, first = len(self._structure.blocks), min(self._why_unfused)
            fused, why = depth - len(self._why_unfused), self._why_unfused[first]
            reasons.append(f"{fused} of {depth} layers are fused, but not layer {first}: {why}" if fused else str(why))
        return "; ".join(reasons)

    @property
    def remaining(self) -> list[str]:
        """The current path, and all that it may step down to."""
        return list(_ORDER[_ORDER.index(self.current) :])

    def __copy__(self) -> Self:
        """One that can step down without changing this one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _reasons=list(self._reasons))
        return twin

    def skip_unsupported(self, longest: int) -> None:
        """Pass over the paths that the model's structure rules out, for prompts of up to `longest` tokens."""
        if self._structure.bare is not None:
            self._go_to(UNBATCHED, Unsupported("it is not a transformers model"))
        for hook in self._hooks:
            has_hook = Unsupported(f"it has {hook.description}")
            if not self._trust_hooks:
                self._go_to(UNBATCHED, has_hook)
            elif hook.module is None:  # it may act anywhere, so no module can be replaced by a kernel
                self._go_to("cached" if hook.replaces_attention else "tree", has_hook)
        if reason := why_unshared(self._structure, longest):
            self._go_to("plain", Unsupported(reason), which="the remaining prompts")
        if self.current in TREE_PATHS:
            follows_state = bool(delta_nets(self._structure, self._device))
            try:
                if reason := why_no_tree(self._structure, longest, follows_state=follows_state):
                    raise Unsupported(reason)
            except Unsupported as unsupported:
                self._go_to("cached", unsupported)

    def length_limit(self) -> int | None:
        """The longest prompt that the fastest possible path is right for, if it has a limit.

        Longer prompts are scored last, so that only they take a slower path.
        """
        fastest = self.path_for(longest=1)
        limits = [self._structure.rope_threshold] if fastest in _SHARING_PATHS else []
        limits += [longest_dense_prompt(self._structure)] if fastest in TREE_PATHS else []
        return min(filter(None, limits), default=None)

    def path_for(self, *, longest: int) -> str:
        """Where `skip_unsupported` would go. Nothing changes."""
        ahead = copy.copy(self)
        with recorded_warnings(silent=True):
            ahead.skip_unsupported(longest)
        return ahead.current

    def skip_tree_paths(self) -> None:
        """For generating, which goes on from the model's own KV cache."""
        if self._structure.bare is not None:
            raise ModelError("only a transformers model can generate; use a protocol that scores the choices")
        self._go_to("cached", Unsupported("it generates"))

    def step_down(self, reason: Unsupported) -> None:
        """Give up the current path after a failed check. Raises a ModelError if it was the last."""
        if self.current == UNBATCHED:
            raise ModelError(f"the model cannot be scored: {reason}") from reason
        if self.current not in TREE_PATHS:
            slower = _ORDER[_ORDER.index(self.current) + 1]
        elif self.current == "fused" and reason.may_be_our_kernels:
            slower = "tree"
        elif isinstance(reason, Disagreement):  # tokens meet in some unknown way, which a cache may not hold either
            slower = "plain"
        else:
            slower = "cached"
        self._go_to(slower, reason)

    def build(
        self, weights: Weights, *, probe: np.ndarray, longest: int, findings: Findings | None = None
    ) -> ExecutionPath:
        """The current path, self-checked on the probe's tokens. Earlier `findings` are only confirmed."""
        if self.current in TREE_PATHS:
            path = TreePath(weights, probe=probe, longest=longest, findings=findings)
            self._why_unfused = path.why_unfused
            return path
        if self.current == "cached":
            return CachedPath(weights, probe=probe)
        return PlainPath(weights, probe=probe, unbatched=self.current == UNBATCHED)

    def assume_alike(self, first_alike: Sequence[int]) -> None:
        """Take each block to be fused or not as the first of its kind was. `first_alike` is by block."""
        known = self._why_unfused
        self._why_unfused = {index: known[first] for index, first in enumerate(first_alike) if first in known}

    def announce(self) -> None:
        """Say at the start of a run what will make it slow."""
        self._has_started = True
        if self.current not in TREE_PATHS:
            announce_slow_delta_rule(self._structure, self._device)
        if self._hooks and not self._trust_hooks and self._structure.bare is None:
            more = f" and {len(self._hooks) - 1} more" if len(self._hooks) > 1 else ""
            warn(
                f"the model has {self._hooks[0].description}{more}. Such code may depend on a token's row, so "
                "prompts run whole and one at a time, as in your own forward, which is many times slower. If it "
                "treats every token alike, pass trust_hooks=True"
            )
        else:
            self._announce_if_unshared()

    def _announce_if_unshared(self, which: str = "prompts") -> None:
        if self._has_started and self._why_unshared:
            warn(f"{which} share no prefixes and are each computed whole, since {self._why_unshared}")

    def _go_to(self, path: str, reason: Unsupported, *, which: str = "prompts") -> None:
        """`which` names the prompts that this affects, if the run has started."""
        if _ORDER.index(path) <= _ORDER.index(self.current):
            return
        if path == UNBATCHED:
            given_up = "batched plain"
        elif self.current == "fused" and path != "tree":
            given_up = "tree"
        else:
            given_up = self.current
        reason.announce(f"the {given_up} path")
        if self.current in _SHARING_PATHS and path not in _SHARING_PATHS:
            self._why_unshared = str(reason)
            self._announce_if_unshared(which)
        self.current, self._why_unfused = path, {}
        self._reasons.append(str(reason))
