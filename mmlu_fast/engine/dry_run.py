"""Which path a model will take, found before any of its weights is read.

A copy of its structure with smaller MLPs and random weights makes the self-check on the CPU, until each kind of layer
has been through it.
"""

import copy
from collections import deque
from contextlib import closing, suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.engine import Engine
from mmlu_fast.engine.loop import run_wave
from mmlu_fast.engine.memory.plan import UNBATCHED, MemoryPlan
from mmlu_fast.engine.memory.specs import direct_specs
from mmlu_fast.engine.memory.streaming import StreamedWeights
from mmlu_fast.engine.model.checkpoint import build_skeleton, explained
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.paths.fallback import FallbackOrder
from mmlu_fast.engine.runtime.failures import Unsupported
from mmlu_fast.engine.runtime.sizes import MIB
from mmlu_fast.engine.storage.stored import FileTensor, Pieces
from mmlu_fast.engine.waves import Wave
from mmlu_fast.errors import MMLUFastError, recorded_warnings

_PROBE = np.arange(3, 27, dtype=np.int32)
_SMALL_MLP = 64


class _Noise:
    """Stands in for a file of float32 values."""

    name = "random weights"

    def __init__(self, centre: float, spread: float) -> None:
        self._values = torch.randn(10007, generator=torch.Generator().manual_seed(0), device="cpu") * spread + centre

    def read_into(self, pieces: Pieces) -> None:
        for start, buffer in pieces:
            values = self._values.roll(-(start // 4))
            for part in buffer.view(torch.float32).split(len(values)):
                part.copy_(values[: len(part)])

    def announce(self, offset: int, size: int) -> None:
        pass


def dry_run(fallback: FallbackOrder, engine: Engine, *, longest: int) -> list[str]:
    """Steps down as far as a run would, and returns each path that it tried.

    If the copy cannot be made, the model's structure alone has to do.
    """
    tried = [fallback.current]
    with suppress(MMLUFastError), recorded_warnings(silent=True):
        while engine.structure.blocks and fallback.current != UNBATCHED:
            try:
                _check(fallback, _with_small_mlps(engine), longest)
                break
            except Unsupported as reason:
                fallback.step_down(reason)
                tried.append(fallback.current)
    return tried


def require_streams(fallback: FallbackOrder, engine: Engine, *, longest: int) -> None:
    """On the last path a resident model needs no check. A streamed one does, and raises a ModelError if it fails."""
    try:
        with recorded_warnings(silent=True):
            _check(fallback, _with_small_mlps(engine), longest)
    except Unsupported as reason:
        fallback.step_down(reason)


def _with_small_mlps(engine: Engine) -> LanguageModel:
    checkpoint, model = engine.handle.checkpoint, engine.structure.base
    config = copy.deepcopy(checkpoint.config if checkpoint else model.config)
    settings = vars(config.get_text_config(decoder=True))
    for name in ("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "d_ff", "ffn_dim"):
        if type(settings.get(name)) is int and "state_size" not in settings:  # in Mamba it is the mixer's size
            settings[name] = min(settings[name], _SMALL_MLP)
    if checkpoint:
        small = copy.copy(checkpoint)
        small.config = config
        return LanguageModel(small.skeleton(torch.float32), torch.device("cpu"))
    with explained("build a copy of the model"):
        return LanguageModel(build_skeleton(lambda: type(model)(config).float()), torch.device("cpu"))


def _check(fallback: FallbackOrder, model: LanguageModel, longest: int) -> None:
    def noise(name: str, p: Tensor) -> FileTensor:
        file = _Noise(0, p.shape[-1] ** -0.5) if p.ndim > 1 else _Noise(1, 0.1)
        return FileTensor(name, tuple(p.shape), torch.float32, file, 0)

    stored = dict(model.base.named_parameters(remove_duplicate=False))
    # A skeleton's buffer is NaN where only a checkpoint can give its values.
    stored |= {name: buffer for name, buffer in model.base.named_buffers() if buffer.isnan().any()}
    specs = direct_specs({name: noise(name, tensor) for name, tensor in stored.items()})
    plan = MemoryPlan(
        device=model.device,
        pack_tokens=64,
        splits_blocks=fallback.current == "fused",
        wave_tokens=64,
        expert_group=1,
        step_bytes=MIB,
        copy_bytes=MIB,
    )
    types = getattr(model.text_config, "layer_types", None) or ()
    kinds = [(repr(block), *types[index : index + 1]) for index, block in enumerate(model.blocks)]
    last_new_kind = max(map(kinds.index, kinds), default=0)
    with model.borrowed():
        weights = StreamedWeights(model, specs, plan)
        path = fallback.build(weights, probe=_PROBE, longest=max(longest, len(_PROBE)))
        steps = sum(step.block <= last_new_kind for step in weights.splits.steps)
        trial = path.trial(_PROBE)  # a batch path checks itself in a wave; the tree, as each step is loaded
        with closing(run_wave(path, Wave([], trial=trial)) if trial else path.steps()) as checked:
            deque(islice(checked, steps), maxlen=0)
    fallback.assume_alike([kinds.index(kind) for kind in kinds])
