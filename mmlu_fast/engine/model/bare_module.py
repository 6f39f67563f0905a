"""Any module from token ids to logits, behind the part of transformers' interface that the engine uses."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from mmlu_fast.engine.runtime.failures import is_out_of_memory
from mmlu_fast.errors import ModelError

_LENGTHS = ("block_size", "max_seq_len", "context_length", "n_ctx", "n_positions", "max_position_embeddings")


class BareConfig(PreTrainedConfig):
    model_type = "mmlu_fast_bare"


class BareModel(PreTrainedModel):
    """Nothing is known of the module's structure, so it is given one whole prompt at a time."""

    config_class = BareConfig

    def __init__(self, module: nn.Module) -> None:
        super().__init__(BareConfig())
        self.module, self.training = module, module.training
        self.config.max_position_embeddings = _stated_context_length(module)
        self.config.num_hidden_layers, self.config.hidden_size, self.config.num_attention_heads = 0, 1, 1
        like = next((x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()), torch.zeros(()))
        self._takes_keyword = _takes_input_ids_by_keyword(module)
        self.config.vocab_size = self._vocabulary_size(like.device)
        stand_in = torch.zeros((self.config.vocab_size, 1), dtype=like.dtype, device=like.device)
        self._unregistered = [nn.Embedding.from_pretrained(stand_in)]  # tells the device, dtype and vocabulary

    @classmethod
    def can_generate(cls) -> bool:
        return True

    def get_input_embeddings(self) -> nn.Module:
        return self._unregistered[0]

    def get_output_embeddings(self) -> None:
        return None

    def forward(self, input_ids: Tensor, **_: Any) -> CausalLMOutput:
        name, length = type(self.module).__name__, input_ids.shape[1]
        try:
            output = self.module(input_ids=input_ids) if self._takes_keyword else self.module(input_ids)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            advice = ". If that is more than it takes, pass max_length" if length > 2 else ""
            raise ModelError(f"{name} fails on {length} token ids: {error!r:.200}{advice}") from error
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if isinstance(logits, tuple | list):  # beside a loss or a state
            logits = next((x for x in logits if isinstance(x, Tensor) and x.ndim == 3), None)
        if not isinstance(logits, Tensor) or tuple(logits.shape[:-1]) not in ((1, length), (1, 1)):
            found = list(logits.shape) if isinstance(logits, Tensor) else type(output).__name__
            raise ModelError(
                f"given token ids of [1, {length}], {name} must give logits of [1, {length}, vocabulary], not {found}"
            )
        return CausalLMOutput(logits=logits)

    def _vocabulary_size(self, device: torch.device) -> int:
        modes = {module: module.training for module in self.module.modules()}
        try:
            with torch.no_grad():
                return self.eval()(torch.zeros((1, 2), dtype=torch.int64, device=device)).logits.shape[2]
        finally:
            for module, mode in modes.items():
                module.training = mode


def _stated_context_length(module: nn.Module) -> int | None:
    for holder in (module, *(getattr(module, name, None) for name in ("config", "args", "params"))):
        for key in _LENGTHS:
            length = holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)
            if type(length) is int and length > 0:
                return length
    return None


def _takes_input_ids_by_keyword(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # its forward has no signature
        return False
    parameter = inspect.signature(module.forward).parameters.get("input_ids")
    return parameter is not None and parameter.kind != inspect.Parameter.POSITIONAL_ONLY
