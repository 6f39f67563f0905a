"""Results and comparisons in a notebook, as static HTML that needs none of the `analysis` extra."""

from collections.abc import Sequence
from dataclasses import replace

from mmlu_fast.analysis.findings import (
    calibration_tables,
    divergence_tables,
    letter_table,
    rotation_tables,
    score_table,
)
from mmlu_fast.analysis.tables import Table, escape_html
from mmlu_fast.results.record import Record


def result_html(result: Record) -> str:
    headline, full = score_table(result, subjects=False), score_table(result)
    headline = replace(headline, note="\n".join([result.work, *(f"Warning: {w}" for w in result.warnings)]))
    subjects = Table("Subjects", full.header, full.rows[len(headline.rows) :])
    return tables_html(
        [headline, *divergence_tables(result), *rotation_tables(result)],
        [subjects, *calibration_tables(result), letter_table(result)],
    )


def tables_html(shown: Sequence[Table], folded: Sequence[Table]) -> str:
    def body(table: Table) -> str:
        return table.html() + "".join(f"<p>{escape_html(line)}</p>" for line in table.note.splitlines())

    parts = [f"<p><strong>{escape_html(table.title)}</strong></p>{body(table)}" for table in shown]
    parts += [f"<details><summary>{escape_html(t.title)}</summary>{body(t)}</details>" for t in folded]
    # The classes stop MathJax 2 and 3 from typesetting what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
