"""A table of plain text, and its forms for a terminal, a page and Markdown. Each does its own escaping."""

import html
import math
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from mmlu_fast import terminal
from mmlu_fast.terminal import printable

# An underscore between letters starts no emphasis, so subjects' names stay readable. The colon, the at sign
# and the dot of "www." would start links.
_MARKDOWN_ACTIVE = re.compile(r"[\\`*\[\]|~$#!@]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]  # empty for a list of facts
    rows: list[list[str]]
    note: str = ""
    marked: int | None = None  # a row that stands out on a page

    def text(self) -> str:
        body = terminal.table([self.header, *self.rows] if self.header else self.rows)
        note = textwrap.fill(printable(self.note), 100, break_on_hyphens=False)
        return "\n".join(filter(None, [printable(self.title), body, note]))

    def html(self) -> str:
        def line(tag: str, row: list[str], marked: bool = False) -> str:
            cells = "".join(f"<{tag}>{escape_html(cell)}</{tag}>" for cell in row)
            return f'<tr class="marked">{cells}</tr>' if marked else f"<tr>{cells}</tr>"

        head = f"<thead>{line('th', self.header)}</thead>" if self.header else ""
        body = "".join(line("td", row, i == self.marked) for i, row in enumerate(self.rows))
        return f"<table>{head}<tbody>{body}</tbody></table>"

    def markdown(self) -> str:
        def line(row: Iterable[str]) -> str:
            return "| " + " | ".join(row) + " |"

        header = self.header or [""] * len(self.rows[0])  # Markdown has no table without one
        rule = line(["---", *["---:"] * (len(header) - 1)])
        lines = [line(map(escape_markdown, row)) for row in (header, *self.rows)]
        parts = [f"**{escape_markdown(self.title)}**", "\n".join([lines[0], rule, *lines[1:]])]
        return "\n\n".join(filter(None, [*parts, escape_markdown(self.note)])) + "\n"


def tables_as_text(tables: Iterable[Table]) -> str:
    return "\n\n".join(table.text() for table in tables)


def tables_as_markdown(tables: Iterable[Table]) -> str:
    return "\n".join(table.markdown() for table in tables)


def escape_html(text: str) -> str:
    return html.escape(printable(text, keep="\n\t"))


def escape_markdown(text: str) -> str:
    return html.escape(_MARKDOWN_ACTIVE.sub(r"\\\g<0>", printable(text.strip())), quote=False)


def percent(fraction: float | None, digits: int = 1) -> str:
    return "-" if fraction is None or math.isnan(fraction) else f"{100 * fraction:.{digits}f}"


def points(difference: float, digits: int = 1) -> str:
    return f"{100 * difference:+z.{digits}f}"


def nats(divergence: float | None) -> str:
    return "-" if divergence is None else f"{divergence:.3g}"


def bytes_text(size: float | None) -> str:
    if size is None:
        return "unknown"
    power = min(int(math.log10(max(rounded := float(f"{size:.3g}"), 1))) // 3, 4)
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def p_value_text(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def parameters_text(count: float | None) -> str:
    if count is None:
        return "unknown"
    rounded = float(f"{count:.3g}")
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"
