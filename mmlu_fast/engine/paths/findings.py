"""Remembering that a model has passed its checks, so that a change of its weights' values alone repeats few of them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from mmlu_fast.engine.layers.fused_attention import AttentionForm
from mmlu_fast.engine.layers.linear import is_plain
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.model.structure import structure_digest
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.kernels import matmul_library


@dataclass(frozen=True)
class Findings:
    """What the tree's self-check has learnt. It holds no part of the model."""

    # The sublayers whose core is ours, and the whole blocks with our kernels inside.
    fused_cores: dict[Step, AttentionForm | None] = field(default_factory=dict)
    why_unfused: dict[int, Unsupported] = field(default_factory=dict)  # by block


class StaleFindings(Exception):
    """The model no longer behaves as it did when it was checked, though its structure is the same."""


class _Passed(NamedTuple):
    longest: int  # the longest prompt that it holds for
    findings: Findings


class PassedChecks:
    """By the model's structure and the kind of run."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, _Passed] = {}

    def recall(self, model: LanguageModel, kind_of_run: Hashable, *, longest: int) -> Findings | None:
        passed = self._passed.get(_key(model, kind_of_run)) if self._passed else None
        return passed.findings if passed and longest <= passed.longest else None

    def keep(self, model: LanguageModel, kind_of_run: Hashable, *, longest: int, findings: Findings) -> None:
        """Not while a matrix is still zero, as a new adapter's is: it would have hidden whatever feeds it."""
        matrices = [p for p in (model.layers or model.base).parameters() if p.ndim > 1 and is_plain(p)]
        if not matrices or torch.stack([p.select(0, 0).any().to(model.device) for p in matrices]).all():
            self._passed[_key(model, kind_of_run)] = _Passed(longest, findings)

    def forget(self) -> None:
        self._passed.clear()


_BY_MODEL: WeakKeyDictionary[Any, PassedChecks] = WeakKeyDictionary()


def checks_passed_by(model: LanguageModel) -> PassedChecks:
    return _BY_MODEL.setdefault(model.base, PassedChecks())


def _key(model: LanguageModel, kind_of_run: Hashable) -> Hashable:
    return structure_digest(model), kind_of_run, matmul_library.pinned()
