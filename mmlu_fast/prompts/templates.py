"""A protocol's Jinja templates, whose errors say where they are."""

import traceback
from collections.abc import Callable, Collection
from typing import Any

from jinja2 import TemplateSyntaxError, meta, nodes

from mmlu_fast.errors import UsageError
from mmlu_fast.prompts import sandbox


class Template:
    def __init__(self, source: str, variables: Collection[str], place: Callable[[int], str]) -> None:
        """`place` names a line of the source, from 1."""
        self._place, self._source_length = place, len(source)
        try:
            tree = sandbox.parse(source)
            self._template = sandbox.compile_limited(source)
            self.used_variables = meta.find_undeclared_variables(tree)
        except TemplateSyntaxError as error:
            raise UsageError(f"{place(error.lineno)}: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError):  # the last two come from Python's own compiler
            raise UsageError(f"{place(1)}: it is nested too deeply for Python, which allows 20 loops") from None
        except ValueError as error:  # a number with thousands of digits
            raise UsageError(f"{place(1)}: {error}") from None
        for node in tree.find_all(nodes.Name):
            if node.name in self.used_variables and node.name not in variables:
                raise UsageError(f"{place(node.lineno)}: there is no {node.name!r} here, only {', '.join(variables)}")

    def render(self, values: dict[str, Any], subject: str) -> str:
        """`subject` says what it is rendered for."""
        try:
            return sandbox.render_limited(self._template, values, self._source_length)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next((frame.lineno for frame in reversed(frames) if frame.filename == "<template>"), None)
            raise UsageError(f"{self._place(line or 1)}: {error}, for {subject}") from None
