"""A Result in other tools' formats."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from mmlu_fast.analysis.findings import divergence_tables, score_table
from mmlu_fast.analysis.letters import choice_letters
from mmlu_fast.analysis.lm_eval_results import lm_eval_results
from mmlu_fast.analysis.sweep import sweeps_of
from mmlu_fast.analysis.tables import tables_as_markdown
from mmlu_fast.errors import UsageError, import_extra
from mmlu_fast.results.record import QuestionResult, Record
from mmlu_fast.results.storage import question_record, record_to_json

_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f]*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def question_rows(result: Record) -> list[dict[str, Any]]:
    """One flat record a question, with a column for each letter. Outputs that the run lacks get no column."""
    letters = choice_letters(result.questions)
    rows = []
    for question in result.questions:
        row = _description(result, question)
        row |= {"text": question.text, "answer": question.answer, "prediction": question.prediction}
        optional: dict[str, Any] = {"prediction_norm": question.prediction_norm, "generation": question.generation}
        optional |= {"kl": question.kl, "top_agrees": question.top_agrees, "cut_off": question.cut_off}
        optional |= {"filtered": question.filtered}
        row |= {name: value for name, value in optional.items() if value is not None}
        for name, values in (
            ("choice", question.choices),
            ("prob", question.probs),
            ("logprob", question.logprobs),
        ):
            if values is not None:
                row |= {f"{name}_{x}": values[i] if i < len(values) else None for i, x in enumerate(letters)}
        if (picks := question.rotations) is not None:
            row |= {f"rotation_{i}": picks[i] if i < len(picks) else None for i in range(len(letters))}
        rows.append(row)
    return rows


def to_dataframe(result: Record) -> Any:
    return import_extra("pandas", "analysis").DataFrame(question_rows(result))


def to_csv(result: Record) -> str:
    return _csv(question_rows(result))


def _csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: _spreadsheet_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def to_jsonl(result: Record, **run: Any) -> str:
    records = (run | _description(result, question) | question_record(question) for question in result.questions)
    return "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)


# By the name that `mmlu-fast export --format` takes.
EXPORTS: dict[str, Callable[[Record], str]] = {
    "csv": to_csv,
    "jsonl": to_jsonl,
    "markdown": lambda result: tables_as_markdown([score_table(result), *divergence_tables(result)]),
    "json": lambda result: record_to_json(result) + "\n",
    "lm-eval": lambda result: json.dumps(lm_eval_results(result), indent=2, allow_nan=False) + "\n",
}


def export_runs(results: Sequence[Record], kind: str) -> str:
    """Several runs as one file, in which each row says which run it is from."""
    if kind == "lm-eval":
        raise UsageError("lm-eval's results file holds one run; name one of the folders within")
    if kind == "markdown":
        return tables_as_markdown(sweep.table() for sweep in sweeps_of(results))
    if kind == "json":
        return "[" + ",\n".join(map(record_to_json, results)) + "]\n"
    curves = [curve for sweep in sweeps_of(results) for curve in sweep.curves]
    runs = [
        ({"model": curve.label, "step": own.model.step, "protocol": own.settings.protocol, "shots": shots}, own)
        for curve in curves
        for shots, own in curve.runs.items()
    ]
    if kind == "csv":
        return _csv([run | row for run, result in runs for row in question_rows(result)])
    return "".join(to_jsonl(result, **run) for run, result in runs)


def _description(result: Record, question: QuestionResult) -> dict[str, Any]:
    return {
        "subject": question.subject,
        "index": question.index,
        "category": result.data.categories.get(question.subject),
        "subcategory": result.data.subcategories.get(question.subject),
        "correct": question.correct,
        "confidence": question.confidence,
    }


def _spreadsheet_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return "'" + value
    return value
