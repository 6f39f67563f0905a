"""What the checks have found of a model, so that they are not made again while only its weights' values change."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from mmlu_fast.engine.layers.fused import AttentionForm
from mmlu_fast.engine.layers.head import HeadMaker
from mmlu_fast.engine.layers.linear import is_plain
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.structure import structure_digest
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels import matmul_library


@dataclass(frozen=True)
class Findings:
    """All that a path learns from its self-check. It holds no part of the model."""

    head: HeadMaker
    # Of the tree's paths:
    extra_outputs: int = 0
    fused: dict[int, AttentionForm | None] = field(default_factory=dict)
    why_unfused: dict[int, Unsupported] = field(default_factory=dict)


class StaleFindings(Exception):
    """The model no longer behaves as it did when it was checked, though its structure is the same."""


class PassedChecks:
    """By structure and kind of run, each with the longest prompt that it holds for."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, tuple[int, Findings]] = {}

    def recall(self, model: LanguageModel, run: Hashable, *, longest: int) -> Findings | None:
        checked, findings = self._passed.get(_key(model, run), (0, None)) if self._passed else (0, None)
        return findings if longest <= checked else None

    def forget(self) -> None:
        self._passed.clear()

    def keep(self, model: LanguageModel, run: Hashable, *, longest: int, findings: Findings) -> None:
        """Not while a matrix is still zero, as a new adapter's is: it would have hidden whatever feeds it."""
        matrices = [p for p in (model.layers or model.base).parameters() if p.ndim > 1 and is_plain(p)]
        if not matrices or torch.stack([p.select(0, 0).any().to(model.device) for p in matrices]).all():
            self._passed[_key(model, run)] = longest, findings


_BY_MODEL: WeakKeyDictionary[Any, PassedChecks] = WeakKeyDictionary()


def checks_passed_by(model: LanguageModel) -> PassedChecks:
    return _BY_MODEL.setdefault(model.base, PassedChecks())


def _key(model: LanguageModel, run: Hashable) -> Hashable:
    return structure_digest(model), run, matmul_library.pinned()
