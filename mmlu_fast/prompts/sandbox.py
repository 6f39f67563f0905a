"""Jinja's sandbox, with limits on how long a template runs and how much text it makes.

Jinja's own keeps a template from Python's internals, but lets it loop or grow without end.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateRuntimeError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_STEPS = 100_000  # loop turns, calls, filters and operators, in one rendering
MAX_ADDED_CHARACTERS = 100_000  # beyond MAX_COPIES times those of the template and its variables
MAX_COPIES = 10
_MAX_NUMBER_BITS = 1024
_CHARACTERS_PER_STEP = 1000  # so that work on a long text counts for more
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "round", "tojson"}


@dataclass
class _Budget:
    """What is left to one rendering."""

    source_length: int
    values: Mapping[str, Any]
    steps: int = MAX_STEPS

    @cached_property
    def max_characters(self) -> int:
        return MAX_ADDED_CHARACTERS + MAX_COPIES * (self.source_length + sum(map(_size, self.values.values())))

    def step(self, result: Any = None) -> Any:
        size = _size(result)
        self.require_room(size)
        self.steps -= 1 + size // _CHARACTERS_PER_STEP
        if self.steps < 0:
            raise TemplateRuntimeError(f"it takes more than the {MAX_STEPS:,} steps that a template may")
        return result

    def require_room(self, size: int) -> None:
        if size > MAX_ADDED_CHARACTERS and size > self.max_characters:  # the first test spares measuring the values
            raise TemplateRuntimeError(
                f"it makes more than {self.max_characters:,} characters; a template may make "
                f"{MAX_ADDED_CHARACTERS:,} beyond {MAX_COPIES} times its own length and its variables'"
            )


_BUDGET: ContextVar[_Budget] = ContextVar("template_budget")


def parse(source: str) -> nodes.Template:
    return _SANDBOX.parse(source)


def compile_limited(source: str) -> Template:
    tree = _CountSteps().visit(parse(source))
    return _SANDBOX.from_string(tree.set_environment(_SANDBOX))


def render_limited(template: Template, values: Mapping[str, Any], source_length: int) -> str:
    token = _BUDGET.set(_Budget(source_length, values))
    try:
        return template.render(values)
    finally:
        _BUDGET.reset(token)


class _CountSteps(NodeTransformer):
    """Jinja has no hook for a loop, for `~` or for a list that is written out, so they are sent through filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "each_a_step")
        return node

    def visit_Concat(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        is_assigned_to = getattr(node, "ctx", "load") != "load"
        return node if is_assigned_to else _filtered(node, "one_step")

    visit_List = visit_Tuple = visit_Dict = visit_Concat


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, keep_trailing_newline=True)
        del self.globals["lipsum"]
        self.filters = {name: _limited_filter(name, function) for name, function in self.filters.items()}
        self.filters |= {"each_a_step": _each_a_step, "one_step": _one_step}

    @staticmethod
    def concat(parts: Iterable[str]) -> str:  # type: ignore[override]
        """Joins the output of the template, or of a macro or block in it."""
        budget, kept, size = _BUDGET.get(), [], 0
        for part in parts:
            size += len(part)
            budget.require_room(size)
            kept.append(part)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        budget, method = _BUDGET.get(), getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(text := getattr(method, "__self__", None), str):
            budget.require_room(_growth(method.__name__, text, [*args, *kwargs.values()]))
        return budget.step(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_NUMBER_BITS:
                raise TemplateRuntimeError(f"it makes a number of more than {_MAX_NUMBER_BITS:,} bits")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.require_room(count * _size(repeated))
        elif operator == "%":
            budget.require_room(_growth("format", left, [right]))
        return budget.step(super().call_binop(context, operator, left, right))


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    value_at = 1 if hasattr(function, "jinja_pass_arg") else 0  # after the context or environment that it asks for

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()  # there is none while Jinja folds constants, which it then leaves to the rendering
        budget.require_room(_growth(name, args[value_at], [*args[value_at + 1 :], *kwargs.values()]))
        return budget.step(function(*args, **kwargs))

    return limited


def _growth(name: str, value: Any, arguments: list[Any]) -> int:
    """About how much a filter or a string's method would add, for those that can add a lot in one call."""
    if name in _PADDING:
        width = max((abs(x) if isinstance(x, int) else _size(x) for x in arguments), default=0)
        return width * (1 + str(value).count("\n")) if name == "indent" else width
    if name == "replace" and len(arguments) > 1:
        return str(value).count(str(arguments[0])) * _size(arguments[1])
    if name == "join" and arguments:  # the separator is the filter's argument, but the method's own string
        return min(_length(value) * _size(arguments[0]), _size(value) * _length(arguments[0]))
    if name == "format" and isinstance(value, str):
        widths = re.findall(r"(?:%[-+ #]*\d*?\.?|:[^{}\d]*\d*?\.?)(\d{6,})", value)
        return max(map(int, widths), default=0)
    return 0


def _size(value: Any) -> int:
    """In characters, with one for each item of a collection."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, tuple | list):
        return len(value) + sum(map(_size, value))
    return _size(tuple(value.items())) if isinstance(value, dict) else 0


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | tuple | list | range) else 0


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@pass_context  # which keeps Jinja from calling it while it compiles
def _each_a_step(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = _BUDGET.get()
    for item in items:
        budget.step()
        yield item


@pass_context
def _one_step(_: Context, value: Any) -> Any:
    return _BUDGET.get().step(value)


_SANDBOX = _Sandbox()
