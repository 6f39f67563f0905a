"""A caller's model: what is inside its wrappers, and how to borrow it without leaving a trace."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mmlu_fast.engine.model.bare_module import BareModel
from mmlu_fast.engine.model.precision import real_precision
from mmlu_fast.engine.runtime.devices import without_cudnn_attention
from mmlu_fast.engine.runtime.failures import Failure, trial
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.backends import upload
from mmlu_fast.process_settings import process_wide

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class LanguageModel:
    def __init__(self, model: Any, device: torch.device | None = None, adapter: dict[str, Any] | None = None) -> None:
        """`adapter` is the config of one that a skeleton will be given once it is loaded."""
        if not isinstance(model, nn.Module):
            raise ModelError(f"the model must be a torch module, a hub name or a folder, not {type(model).__name__}")
        if any(_is_sharded(module) for module in model.modules()):
            raise ModelError("the model's weights are sharded across processes; save a checkpoint and evaluate that")
        self.outermost, self._coming_adapters = model, [adapter] if adapter else []
        self.module: Any = _unwrapped(model)  # it keeps a PEFT wrapper
        self._called = _unwrapped(model, keep_hooked=True)
        self.base: Any = (
            _unwrapped(self.module.get_base_model()) if hasattr(self.module, "get_base_model") else self.module
        )
        if not hasattr(self.base, "can_generate") or not self.base.can_generate():
            if type(self.base).__module__.startswith("transformers."):
                raise ModelError(
                    f"{type(self.base).__name__} does not predict the next token. Load the model with "
                    "AutoModelForCausalLM or AutoModelForSeq2SeqLM"
                )
            self.base = self.module = self._called = BareModel(self._called)
        self.config = self.base.config
        self.text_config = self.config.get_text_config(decoder=True)
        self.embedding = self.base.get_input_embeddings()
        self.device = device or _device_of(self.embedding)
        self.dtype: torch.dtype = next(
            p.dtype for p in (*self.embedding.parameters(), *self.base.parameters()) if p.is_floating_point()
        )

    @property
    def bare(self) -> nn.Module | None:
        """The caller's module, if it is not one of transformers' kind."""
        return self.base.module if isinstance(self.base, BareModel) else None

    @property
    def encoder_decoder(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @cached_property
    def arguments(self) -> set[str]:
        """The names that its `forward` lists."""
        return set(inspect.signature(type(self.base).forward).parameters)

    @cached_property
    def layers(self) -> nn.ModuleList | None:
        """The text decoder's list of layers."""
        depth = getattr(self.text_config, "num_hidden_layers", None)
        owners = [m for m in self.base.modules() if any(child is self.embedding for child in m.children())]
        for root in (*owners, self.base):
            if lists := [m for m in root.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]:
                return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))
        return None

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """All its layers in the order in which they run: an encoder's, and then the decoder's."""
        if not self.encoder_decoder:
            return list(self.layers or ())
        sides = [self.base.get_encoder(), self.base.get_decoder()]
        lists = [next((m for m in side.modules() if isinstance(m, nn.ModuleList)), ()) for side in sides]
        return [*lists[0], *lists[1]] if all(lists) and lists[0] is not lists[1] else []

    @cached_property
    def precision(self) -> torch.dtype:
        """What its rounding is judged by. Finding out may run a few of its modules."""
        with suppress(Failure), trial("trying its projections"):  # some take more than their input
            return real_precision(self.base, self.dtype)
        return self.dtype

    @cached_property
    def routed(self) -> bool:
        """Whether it is a mixture of experts."""
        return any("expert" in name or "moe" in name for name, _ in self.base.named_modules())

    @cached_property
    def adapter_reads_prompt(self) -> bool:
        """Whether an adapter adds tokens, or acts on what it finds in the whole prompt."""
        adapters = [*self._coming_adapters, *map(vars, getattr(self.module, "peft_config", {}).values())]
        return any(
            "num_virtual_tokens" in adapter
            or adapter.get("alora_invocation_tokens")
            or adapter.get("peft_type") == "XLORA"
            for adapter in adapters
        )

    @cached_property
    def rope_threshold(self) -> int | None:
        """The length past which the rotary frequencies depend on the longest sequence in a batch."""
        rope = (
            getattr(self.text_config, "rope_parameters", None) or getattr(self.text_config, "rope_scaling", None) or {}
        )
        context = getattr(self.text_config, "max_position_embeddings", 0)
        limits = []
        for kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
            name = str(kind.get("rope_type", kind.get("type")))
            if "dynamic" in name:
                limits.append(context)
            elif name in ("longrope", "su") or "long_mscale" in kind:
                original = getattr(self.text_config, "original_max_position_embeddings", context)
                limits.append(kind.get("original_max_position_embeddings", original))
        return min(limits, default=None)

    def forward(self, **inputs: Any) -> Any:
        return self._called(**{"use_cache": False, "return_dict": True, **inputs})

    def place_prompt_encoder(self) -> None:
        """For a skeleton: put the tokens that an adapter adds on the device. They are no part of the base model."""
        if self.module is not self.base and (encoder := self.module._modules.get("prompt_encoder")):
            encoder.to(self.device)

    def wake(self, probe: np.ndarray) -> None:
        """Some models finish loading in a hook on their first call, which must find the model whole."""
        if not self.encoder_decoder and any(module._forward_pre_hooks for module in self.module.modules()):
            tokens = upload(probe[None, :2].astype(np.int64), self.device)
            self.forward(input_ids=tokens, attention_mask=torch.ones_like(tokens))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Evaluation mode, with no gradients, autocast or compilation; everything is put back afterwards."""
        with ExitStack() as stack:
            copies: dict[int, Any] = {}
            for module in self.outermost.modules():
                # The tree switches a config's attention, and another thread's model may share that config.
                if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                    stack.callback(vars(module).update, config=config)
                    vars(module)["config"] = copy.deepcopy(config, copies)
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if "_original_forward" in vars(module):  # accelerate's mixed precision wraps it in autocast
                    stack.enter_context(replaced_forward(module, vars(module)["_original_forward"]))
            stack.enter_context(self.positions_forgotten())
            stack.enter_context(torch.no_grad())
            if torch.amp.is_autocast_available(self.device.type):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(_without_compilation())
            stack.enter_context(without_cudnn_attention())
            yield

    @contextmanager
    def positions_forgotten(self) -> Iterator[None]:
        """Rotary modules remember the longest input that they have seen; what they see in here, they forget."""
        with ExitStack() as stack:
            for module in self._rotary_modules:
                stack.enter_context(_position_state_kept(module))
            yield

    @cached_property
    def _rotary_modules(self) -> list[nn.Module]:
        return [m for m in self.base.modules() if "rope_type" in vars(m) or "rope_deltas" in vars(m)]


@process_wide
def _without_compilation() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module's hooks still run, around the replacement."""
    instance_forward = vars(module).get("forward")
    try:
        vars(module)["forward"] = forward
        yield
    finally:
        if instance_forward is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = instance_forward


def first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def _position_state_kept(module: nn.Module) -> Iterator[None]:
    attributes, buffers = copy.copy(vars(module)), dict(module._buffers)
    values = {name: buffer.clone() for name, buffer in buffers.items() if buffer is not None}
    try:
        if hasattr(module, "rope_deltas"):
            vars(module)["rope_deltas"] = None
        module._buffers.update(values)  # the run works on copies
        yield
    finally:
        vars(module).clear()
        vars(module).update(attributes)
        module._buffers.clear()
        module._buffers.update(buffers)


def _unwrapped(module: Any, *, keep_hooked: bool = False) -> Any:
    while isinstance(module, _WRAPPERS) or "_orig_mod" in module._modules:
        if keep_hooked and (module._forward_hooks or module._forward_pre_hooks):
            break
        module = module.module if isinstance(module, _WRAPPERS) else module._orig_mod
    return module


def _is_sharded(module: nn.Module) -> bool:
    direct_parameters = module.parameters(recurse=False)
    flat = type(module).__name__ == "FullyShardedDataParallel"
    return flat or any(type(p).__name__ == "DTensor" or hasattr(p, "ds_id") for p in direct_parameters)


def _device_of(embedding: nn.Module) -> torch.device:
    if (device := next(embedding.parameters()).device).type != "meta":
        return device
    if (hook := getattr(embedding, "_hf_hook", None)) is None:
        raise ModelError("the model is on the meta device and has no weights; pass its name or folder instead")
    return torch.device(hook.execution_device)  # accelerate has offloaded it
