"""A caller's options for the engine, and the device, dtype and memory budget that they come to."""

from dataclasses import dataclass, replace

import torch

from mmlu_fast.engine.memory.plan import Budget
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.paths.fallback import PATHS
from mmlu_fast.engine.runtime.devices import best_device, is_absent_gpu, parse_device, parse_dtype, usual_dtype
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import UsageError, check_count


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The arguments of `evaluate` with the same names, as the caller gave them."""

    device: str | int | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    max_memory: int | str | None = None
    max_host_memory: int | str | None = None
    path: str = "auto"
    pack_tokens: int | None = None
    trust_hooks: bool = False
    only_planned: bool = False  # nothing will run, so the device may be a GPU that this machine lacks

    def for_reference(self, reference: ModelHandle) -> "EngineOptions":
        """A reference model is never downcast, and a loaded one runs where and as it is."""
        if reference.loaded:
            return replace(self, device="auto", dtype="auto")
        return self if parse_dtype(self.dtype) == torch.float32 else replace(self, dtype="auto")

    def fastest_path(self) -> str:
        if self.path not in ("auto", *PATHS):
            raise UsageError(f"path must be auto, {', '.join(PATHS)}, not {self.path!r}")
        return PATHS[0] if self.path == "auto" else self.path

    def budget_for(self, handle: ModelHandle) -> Budget:
        """The device that the model runs on, and the memory that it may use."""
        check_count("pack_tokens", self.pack_tokens)
        max_memory = parse_size(self.max_memory, "max_memory")
        device: torch.device | None
        if self.only_planned and is_absent_gpu(self.device):
            if max_memory is None:
                raise UsageError(
                    "there is no GPU here to ask for its memory; give the size of the card as --max-memory"
                )
            device = torch.device("cuda")
        else:
            device = parse_device(self.device)
        if handle.loaded:
            device = _device_for_loaded(handle.loaded, asked=device, has_budget=max_memory is not None)
        return Budget(
            device=device or best_device(),
            max_memory=max_memory,
            max_host_memory=parse_size(self.max_host_memory, "max_host_memory"),
            pack_tokens=self.pack_tokens,
        )

    def dtype_for(self, handle: ModelHandle, device: torch.device) -> torch.dtype:
        asked = parse_dtype(self.dtype)
        if not handle.loaded:
            return asked or usual_dtype(handle.config, device)
        if asked not in (None, handle.loaded.dtype):
            raise UsageError(
                f"a loaded model runs as it is, in {handle.loaded.dtype}; convert it yourself, or leave dtype out"
            )
        return handle.loaded.dtype


def _device_for_loaded(model: LanguageModel, *, asked: torch.device | None, has_budget: bool) -> torch.device:
    """A model on a GPU stays there. One on the CPU is streamed to a GPU if a device or a budget asks for that."""
    if model.device.type != "cpu":
        if asked and asked.type != model.device.type:
            raise UsageError(
                f"a loaded model runs where it is, on {model.device}; move it yourself, or leave device out"
            )
        return model.device
    return asked or (best_device() if has_budget else model.device)
