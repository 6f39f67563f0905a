"""What a model's structure says about the ways in which it can be run."""

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.storage.formats import format_of, quantisation_of

_TOP_K_NAMES = ("index_topk", "token_budget")


def why_unshared(model: LanguageModel, longest: int) -> str | None:
    """Why a prefix cannot be computed once and shared between prompts, or None if it can."""
    if model.encoder_decoder:
        return "it is an encoder-decoder"
    if model.adapter_reads_prompt:
        return "its adapter works on the whole prompt"
    if model.rope_threshold is not None and longest > model.rope_threshold:
        return f"its rotary frequencies depend on a prompt's length beyond {model.rope_threshold} tokens"
    return None


def why_no_tree(model: LanguageModel, longest: int, *, follows_state: bool) -> str | None:
    """Why it cannot run on the token tree, or None. With `follows_state`, our kernels replace its recurrences."""
    if model.layers is None:
        return "it has no single list of layers"
    layer_types = getattr(model.text_config, "layer_types", None) or ()
    if any("compressed" in layer_type for layer_type in layer_types):
        return "its attention also reads summaries of groups of earlier tokens"
    stated = internals.is_stateful(model.base) or "linear_attention" in layer_types
    if not follows_state and (stated or any(isinstance(module, nn.Conv1d) for module in model.layers.modules())):
        return "its layers carry recurrent or convolution state from token to token"
    if not internals.attention_is_replaceable(model.base):
        return "its attention cannot be replaced"
    if (top_k := longest_dense_prompt(model)) and longest > top_k:
        return f"its attention is sparse beyond {top_k} tokens, and only prompts up to that length run on the tree"
    return None


def indexers(module: nn.Module) -> dict[nn.Module, int]:
    """The modules within it that pick keys for sparse attention, each with how many it picks for a query."""
    found = (inner for name, inner in module.named_modules() if name.endswith(".indexer"))
    return {indexer: vars(indexer)[name] for indexer in found for name in _TOP_K_NAMES if name in vars(indexer)}


def longest_dense_prompt(model: LanguageModel) -> int | None:
    """Up to this length sparse attention leaves out no key. None if its attention is not sparse."""
    return min(indexers(model.base).values(), default=None)


def shares_kv(model: LanguageModel) -> bool:
    """Whether its last blocks attend to the keys and values that earlier blocks made."""
    return bool(getattr(model.text_config, "num_kv_shared_layers", 0))


def quantisation_name(model: LanguageModel) -> str | None:
    """A loaded model's quantised format: as its config states it, or else the class of its weights."""
    if stated := format_of(quantisation_of(model.config)):
        return stated.name
    kinds: set[type] = {type(p) for block in model.blocks for p in block.parameters()} - {nn.Parameter}
    kinds |= {type(m) for m in model.base.modules() if "_packed_params" in m._modules}  # torch.ao's
    return "+".join(sorted(f"{kind.__module__.partition('.')[0]} {kind.__name__}" for kind in kinds)) or None


def held_bytes(model: nn.Module) -> int:
    """The bytes of its state dict, scales included. A tied weight counts once."""

    def size(tensor: Any) -> int:
        if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor made of plain ones
            return sum(size(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        return tensor.numel() * tensor.element_size()

    saved = tree_leaves(list(model.state_dict(keep_vars=True).values()))
    return sum(map(size, {id(x): x for x in saved if isinstance(x, Tensor)}.values()))


def batch_dependence(model: nn.Module) -> str | None:
    """A warning, if quantisation makes a prompt's score depend on the prompts beside it."""
    for module in model.modules():
        if cause := _batch_wide_scaling(module):
            return (
                f"this model's quantisation ({cause}) scales activations by the whole batch, so a score "
                "depends slightly on the prompts that run beside it, here and in any other tool"
            )
    return None


def _batch_wide_scaling(module: Any) -> str | None:
    if type(module).__name__ == "Linear8bitLt" and module.state.threshold > 0:
        return "LLM.int8"
    torchao = getattr(
        getattr(dict(module._parameters.items()).get("weight"), "act_quant_kwargs", None), "granularity", None
    )
    compressed = getattr(vars(module).get("quantization_scheme"), "input_activations", None)
    per_tensor = (
        type(torchao).__name__ == "PerTensor"
        or (getattr(compressed, "dynamic", False) and getattr(compressed, "strategy", None) == "tensor")
        or (vars(module).get("activation_scheme") == "dynamic" and vars(module).get("block_size", ()) is None)
    )
    return "dynamic, per tensor" if per_tensor else None
