"""Finding hooks and patches. Such code may count on being given one whole prompt, which no fast path gives it.

A probe cannot clear it, since it may act only at some position or on some token. So it is known by where it
was written: outside the libraries whose hooks and patches treat every token alike.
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
    replaces_attention: bool = False  # then tree attention would leave it out


def find_user_hooks(model: LanguageModel) -> list[UserHook]:
    """The user's hooks and patches: global ones, and those on the model's modules, classes and functions."""
    hooks = [*torch_modules._global_forward_pre_hooks.values(), *torch_modules._global_forward_hooks.values()]
    found = [UserHook(f"the global hook {_name(hook)}", code=hook, module=None) for hook in hooks if is_user_code(hook)]
    for name, module in model.outermost.named_modules():
        found += _on_module(name or "the model", module)

    seen: set[Any] = set()
    for kind in dict.fromkeys(base for module in model.base.modules() for base in type(module).__mro__):
        if "forward" in vars(kind) and _package(kind.__module__) in _VOUCHED_FOR:
            found += _patches(f"{kind.__name__}.forward", vars(kind)["forward"], owner=kind, seen=seen)
    for function in internals.attention_functions(model.text_config):
        patches = _patches("its attention function", function, owner=None, seen=seen)
        found += [patch._replace(replaces_attention=True) for patch in patches]
    for name, function in vars(nn.functional).items():
        if callable(function) and not inspect.isclass(function) and is_user_code(function):
            found += _patches(f"torch.nn.functional.{name}", function, owner=None, seen=seen)
    return found


def has_classes_of_its_own(model: LanguageModel) -> bool:
    """Whether it has the user's classes or remote code. These may take a fast path, once checked on a whole prompt."""
    kinds = {type(module) for module in model.base.modules()}
    return any(is_user_code(forward_of(kind)) or _package(kind.__module__) == "transformers_modules" for kind in kinds)


def forward_of(kind: type) -> Any:
    """A class's `forward`. Plain attribute access raises on a TorchScript class."""
    return inspect.getattr_static(kind, "forward")


def is_user_code(code: Any, allowed: Any = None) -> bool:
    """Whether a callable other than `allowed` was written outside the libraries that we know.

    A function is judged by its globals, which `functools.wraps` does not disguise.
    """
    code = getattr(code, "__func__", code)
    if code is allowed:
        return False
    if (wrapped := getattr(code, "__dict__", {}).get("__wrapped__")) and is_user_code(wrapped, allowed):
        return True
    if isinstance(code, partial):
        return is_user_code(code.func, allowed)
    if inspect.isfunction(code):
        from_the_hub = "kernels-community" in code.__code__.co_filename  # transformers' swap of a layer's kernel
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
        yield UserHook(f"the hook {_name(hook)} on {place}", code=hook, module=module)
    class_forward = forward_of(type(module))
    called = () if is_user_code(class_forward) else _names_in(class_forward)
    for name, value in vars(module).items():
        if (name == "forward" or name in called) and callable(value) and is_user_code(value, allowed=class_forward):
            yield UserHook(f"the patch {_name(value)} of {place}.{name}", code=value, module=module)


def _patches(place: str, function: Any, *, owner: type | None, seen: set[Any]) -> Iterator[UserHook]:
    """Patches that replace a library's function, or one that it calls in the same file."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if is_user_code(function):
        attention = "attention" in place.rpartition(".")[2] or "mask" in place
        yield UserHook(
            f"the patch {_name(function)} of {place}", code=function, module=None, replaces_attention=attention
        )
    elif inspect.isfunction(function := inspect.unwrap(function)):
        for name in sorted(_names_in(function)):
            called = vars(owner).get(name) if owner and name in vars(owner) else function.__globals__.get(name)
            if not callable(called) or inspect.isclass(called):
                continue
            if is_user_code(called) or getattr(called, "__module__", None) == function.__module__:
                yield from _patches(name, called, owner=owner, seen=seen)


def _names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names) - {"loss_function"} if code else set()


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _name(code: Any) -> str:
    code = code.func if isinstance(code, partial) else code
    return code.__code__.co_name if hasattr(code, "__code__") else type(code).__name__
