"""What a protocol's file may say, and reading one. docs/protocols.md describes each key."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from mmlu_fast.data.options import nearest
from mmlu_fast.data.subjects import SCHEMES
from mmlu_fast.errors import UsageError
from mmlu_fast.prompts.named_label import MAX_PATTERN_REPEATS, find_all, is_pattern
from mmlu_fast.prompts.readers import READERS

Place = Callable[[str, int], str]  # names a key, and a line of its text

# A protocol's pattern is tried on this, so that one which backtracks without end is refused before the run.
_SAMPLE_ANSWER = "Let us think about this question step by step and see which of the choices fits best " * 20 + "!"


@dataclass(frozen=True, kw_only=True)
class Definition:
    system: str = ""
    header: str = ""
    question: str = ""
    assistant_start: str = ""
    reply: str = "{{ label }}"
    shot: str = "{{ item }}{{ delimiter }}{{ reply }}\n\n"
    labels: str | list[str] = "{{ letter }}"
    delimiter: str = " "
    answer: str = "label"
    pattern: str | None = None
    stop: list[str] | None = None
    max_new_tokens: int | None = None
    shots: int = 5
    max_length: int | None = None
    drop_shots: bool = False
    first_decoder_step: bool = False
    categories: str = "lm-eval"


def read_file(path: Path) -> tuple[dict[str, Any], Place]:
    try:
        text = path.read_text("utf-8-sig")
        return tomllib.loads(text), partial(_place_in_file, path, text)
    except OSError as error:
        raise UsageError(f"cannot read the protocol {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text, as TOML is. Save the file as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path} is not a protocol: it nests lists or tables, and no key takes those") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not a protocol in TOML: {error}") from None


def place_in_mapping(key: str, line: int) -> str:
    return f"the protocol's {key}" + (f", line {line}" if line else "")


def checked(given: Mapping[str, Any], place: Place) -> Definition:
    known = [field.name for field in fields(Definition)]
    given = {key: value for key, value in given.items() if value is not None}
    for key, value in given.items():
        if key not in known:
            raise UsageError(f"{place(key, 0)}: no such key.{nearest(key, known)} There are {', '.join(known)}")
        wanted, accepts = _VALUES.get(key, ("text", lambda value: isinstance(value, str)))
        if not accepts(value):
            raise UsageError(f"{place(key, 0)}: it must be {wanted}, not {value!r:.60}")
    definition = Definition(**given)
    if not definition.question:
        raise UsageError(f"{place('question', 0)}: every protocol needs this template")
    generates, named = READERS[definition.answer].generates, definition.answer == "generated"
    for key, applies in {"pattern": named, "stop": named, "max_new_tokens": generates}.items():
        if key in given and not applies:
            raise UsageError(f'{place(key, 0)}: this needs answer = "generated"')
    if definition.pattern:
        try:
            find_all(definition.pattern, _SAMPLE_ANSWER)
        except UsageError as error:
            raise UsageError(f"{place('pattern', 0)}: {error}") from None
    return definition


def _place_in_file(path: Path, text: str, key: str, line: int) -> str:
    found = re.search(rf"""^[ \t]*["']?{re.escape(key)}["']?[ \t]*=[ \t]*(\"{{3}}|'{{3}})?(\r?\n)?""", text, re.M)
    if not found:
        return f"{path}, {key}"
    first = text.count("\n", 0, found.end() if line else found.start()) + 1
    if found[1] and line:  # a string of several lines, in which an escape also starts a line of the template
        starts = re.findall(r"\n" if "'" in found[1] else r"\\[\\n]|\\\s*\n|\n", text[found.end() :])
        for start in starts:
            line -= start in ("\n", "\\n")
            if not line:
                break
            first += start.count("\n")
    return f"{path}, line {first}, {key}"


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) and item for item in value)


_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "labels": ("a template or a list of texts", lambda value: isinstance(value, str) or _is_texts(value)),
    "answer": (f"one of {', '.join(READERS)}", lambda value: value in list(READERS)),
    "categories": (" or ".join(SCHEMES), lambda value: value in list(SCHEMES)),
    "pattern": (f"a regular expression with one group and at most {MAX_PATTERN_REPEATS:,} repeats", is_pattern),
    "stop": ("a list of texts", _is_texts),
    "shots": ("a whole number", lambda value: type(value) is int and value >= 0),
    "max_length": ("a whole number of at least 2", lambda value: type(value) is int and value > 1),
    "max_new_tokens": ("a whole number of at least 1", lambda value: type(value) is int and value > 0),
    **dict.fromkeys(("drop_shots", "first_decoder_step"), ("true or false", lambda value: type(value) is bool)),
}
