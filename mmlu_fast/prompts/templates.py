"""Sandboxed Jinja templates, whose errors say where they are."""

import traceback
from collections.abc import Callable, Collection
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmlu_fast.errors import UsageError

_SANDBOX = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)


class Template:
    def __init__(self, source: str, variables: Collection[str], place: Callable[[int], str]) -> None:
        """`place` names a line of the source, from 1."""
        self._place = place
        try:
            tree = _SANDBOX.parse(source)
            self._template, unknown = _SANDBOX.from_string(source), meta.find_undeclared_variables(tree) - {*variables}
        except TemplateSyntaxError as error:
            raise UsageError(f"{place(error.lineno)}: {error.message}") from None
        for node in tree.find_all(nodes.Name):
            if node.name in unknown:
                raise UsageError(f"{place(node.lineno)}: there is no {node.name!r} here, only {', '.join(variables)}")

    def render(self, values: dict[str, Any], subject: str) -> str:
        """`subject` says what it is rendered for."""
        try:
            return self._template.render(values)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next((frame.lineno for frame in reversed(frames) if frame.filename == "<template>"), None)
            raise UsageError(f"{self._place(line or 1)}: {error}, for {subject}") from None
