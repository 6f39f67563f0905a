"""Finding hooks and patches. Such code may count on being given one whole prompt, which no fast path gives it.

A probe cannot clear it, since it may act only at some position or on some token. So it is known by where it
was written: outside the libraries whose own hooks and patches treat every token alike.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as torch_modules

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel

_VOUCHED_FOR = (sys.stdlib_module_names - {"unittest"}) | {
    *("mmlu_fast", "torch", "transformers", "transformers_modules", "accelerate", "peft", "huggingface_hub"),
    *("bitsandbytes", "torchao", "compressed_tensors", "gptqmodel", "optimum", "deepspeed"),
    *("kernels", "liger_kernel", "flash_attn", "xformers", "fla", "mamba_ssm", "causal_conv1d", "triton"),
    *("numpy", "einops", "packaging", "typing_extensions"),
}


class UserHook(NamedTuple):
    description: str
    code: Any
    module: nn.Module | None  # the one that it acts on, or None where that may be any
    replaces_attention: bool = False  # then the tree's own attention would leave it out


def find_user_hooks(model: LanguageModel) -> list[UserHook]:
    hooks = [*torch_modules._global_forward_pre_hooks.values(), *torch_modules._global_forward_hooks.values()]
    found = [UserHook(f"the global hook {_name(hook)}", hook, None) for hook in hooks if is_user_code(hook)]
    for name, module in model.outermost.named_modules():
        found += _on_module(name or "the model", module)

    seen: set[Any] = set()
    for kind in dict.fromkeys(base for module in model.base.modules() for base in type(module).__mro__):
        if "forward" in vars(kind) and _package(kind.__module__) in _VOUCHED_FOR:
            found += _patches(f"{kind.__name__}.forward", vars(kind)["forward"], kind, seen)
    for function in internals.attention_functions(model.text_config):
        patches = _patches("its attention function", function, None, seen)
        found += [patch._replace(replaces_attention=True) for patch in patches]
    for name, function in vars(nn.functional).items():
        if callable(function) and not inspect.isclass(function) and is_user_code(function):
            found += _patches(f"torch.nn.functional.{name}", function, None, seen)
    return found


def has_classes_of_its_own(model: LanguageModel) -> bool:
    """Such classes are the model's definition, so they are checked and not feared; but a short probe will not do."""
    kinds = {type(module) for module in model.base.modules()}
    return any(is_user_code(forward_of(kind)) or _package(kind.__module__) == "transformers_modules" for kind in kinds)


def forward_of(kind: type) -> Any:
    """Asked for in the usual way, a TorchScript class's raises."""
    return inspect.getattr_static(kind, "forward")


def is_user_code(code: Any, own: Any = None) -> bool:
    """By the globals that a function runs in, which `functools.wraps` does not disguise. `own` is let pass."""
    code = getattr(code, "__func__", code)
    if code is own:
        return False
    if (wrapped := getattr(code, "__dict__", {}).get("__wrapped__")) and is_user_code(wrapped, own):
        return True
    if isinstance(code, partial):
        return is_user_code(code.func, own)
    if inspect.isfunction(code):
        from_the_hub = "kernels-community" in code.__code__.co_filename  # transformers' own swap of a layer's kernel
        return not from_the_hub and _package(code.__globals__.get("__name__", "")) not in _VOUCHED_FOR
    return _package(type(code).__module__) not in _VOUCHED_FOR


def _on_module(place: str, module: nn.Module) -> Iterator[UserHook]:
    placing = vars(module).get("_hf_hook")  # accelerate's, which users subclass too
    hooks = [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *getattr(placing, "hooks", [placing]),
    ]
    for hook in filter(is_user_code, hooks):
        yield UserHook(f"the hook {_name(hook)} on {place}", hook, module)
    own = forward_of(type(module))
    called = () if is_user_code(own) else _names_in(own)
    for name, value in vars(module).items():
        if (name == "forward" or name in called) and callable(value) and is_user_code(value, own):
            yield UserHook(f"the patch {_name(value)} of {place}.{name}", value, module)


def _patches(place: str, function: Any, owner: type | None, seen: set[Any]) -> Iterator[UserHook]:
    """In place of a library's function, or of one that it calls from its own file."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if is_user_code(function):
        attention = "attention" in place.rpartition(".")[2] or "mask" in place
        yield UserHook(f"the patch {_name(function)} of {place}", function, None, attention)
    elif inspect.isfunction(function := inspect.unwrap(function)):
        for name in sorted(_names_in(function)):
            called = vars(owner).get(name) if owner and name in vars(owner) else function.__globals__.get(name)
            if not callable(called) or inspect.isclass(called):
                continue
            if is_user_code(called) or getattr(called, "__module__", None) == function.__module__:
                yield from _patches(name, called, owner, seen)


def _names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names) - {"loss_function"} if code else set()


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _name(code: Any) -> str:
    code = code.func if isinstance(code, partial) else code
    return code.__code__.co_name if hasattr(code, "__code__") else type(code).__name__
