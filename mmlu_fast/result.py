"""The public Result: a run's record, with its analyses and exports as attributes."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mmlu_fast.analysis.accuracy import Breakdown, breakdown_of
from mmlu_fast.analysis.calibration import Calibration, calibration_of
from mmlu_fast.analysis.exports import EXPORTS, to_dataframe
from mmlu_fast.analysis.findings import divergence_tables, estimate_text, other_scores
from mmlu_fast.analysis.letters import LetterBias, Robustness, letter_bias_of, robustness_of
from mmlu_fast.analysis.notebook import result_html
from mmlu_fast.analysis.tables import percent
from mmlu_fast.errors import UsageError
from mmlu_fast.results.journal import save_unless_taken
from mmlu_fast.results.record import QuestionResult, Record, Score, by_subject, chance_of, grouped
from mmlu_fast.results.storage import load_record, write_atomically
from mmlu_fast.terminal import printable, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def load_result(folder_or_file: str | os.PathLike[str]) -> "Result":
    """Open a saved run, given its folder or its `result.json`."""
    return Result.of(load_record(folder_or_file))


@dataclass(frozen=True, repr=False)
class Result(Record):
    """Every question's outcome, and how it was obtained. Analyses are computed on first use."""

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(**{field.name: getattr(record, field.name) for field in fields(Record)})

    @property
    def calibration(self) -> Calibration | None:
        """Confidence against accuracy; None where the protocol gives no probabilities."""
        return calibration_of(self)

    @property
    def breakdown(self) -> Breakdown:
        """Accuracies with 95% intervals and tests against chance. Needs the `analysis` extra."""
        return breakdown_of(self)

    @property
    def letter_bias(self) -> LetterBias:
        return letter_bias_of(self)

    @property
    def robustness(self) -> Robustness | None:
        """How the answers stand up to rotating the choices; None without permute=True."""
        return robustness_of(self)

    @property
    def other_scores(self) -> list[tuple[str, float]]:
        """The figures that are printed under the accuracy, with their labels."""
        return other_scores(self)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write `result.json` in `folder`, atomically, and return its path.

        A folder that holds another run, finished or not, is refused with a `ResultError` unless `overwrite` is set.
        """
        return save_unless_taken(self, folder, overwrite=overwrite)

    def report(self, path: str | os.PathLike[str], *, mistakes: int = 500) -> Path:
        """Write the HTML report, listing the `mistakes` most confident wrong answers."""
        from mmlu_fast.analysis.report import write_report

        return write_report(self, path, mistakes=mistakes)

    def plot(self, kind: str = "subjects") -> "Figure":
        """A matplotlib figure: "subjects", "confidence" or "reliability"."""
        from mmlu_fast.analysis.plots import RESULT_PLOTS

        if kind not in RESULT_PLOTS:
            raise UsageError(f"there is no plot called {kind!r}. Choose from {', '.join(RESULT_PLOTS)}")
        return RESULT_PLOTS[kind](self)

    def to_dataframe(self) -> "DataFrame":
        """One row a question."""
        return to_dataframe(self)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """One row a question. Like the exports below, it returns the text, and writes it if given a path."""
        return self._export("csv", path)

    def to_jsonl(self, path: str | os.PathLike[str] | None = None) -> str:
        return self._export("jsonl", path)

    def to_markdown(self, path: str | os.PathLike[str] | None = None) -> str:
        return self._export("markdown", path)

    def to_lm_eval(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The contents of lm-eval's results file, also written as JSON if given a path."""
        return json.loads(self._export("lm-eval", path))

    def _export(self, kind: str, path: str | os.PathLike[str] | None) -> str:
        text = EXPORTS[kind](self)
        if path is not None:
            write_atomically(Path(path).expanduser(), text)
        return text

    def _repr_html_(self) -> str:
        return result_html(self)

    def __str__(self) -> str:
        def row(name: str, score: Score, questions: Sequence[QuestionResult]) -> list[str]:
            figures = (score.accuracy, score.stderr, chance_of(questions))
            return [name, str(score.count), *(percent(figure, 2) for figure in figures)]

        by_category = grouped(self.questions, lambda question: self.data.categories.get(question.subject))
        rows = [["", "Questions", "Accuracy %", "Std. error", "Chance %"]]
        for scores, members in ((self.subjects, by_subject(self.questions)), (self.categories, by_category)):
            if scores:
                rows += [*(row(name, score, members[name]) for name, score in scores.items()), []]
        rows.append(row("all", self.total, self.questions))
        rows += [[name, "", percent(score, 2)] for name, score in self.other_scores]
        parts = [printable(self.title), table(rows)]
        if self.robustness is not None:
            parts.append(
                f"The answer survives {self.robustness.survival:.2%} of rotations, "
                f"and all of them in {self.robustness.consistent:.2%} of questions"
                + (f"; {self.robustness.left_out:,} are left out" if self.robustness.left_out else "")
            )
        parts += [own.text() for own in divergence_tables(self)]
        return "\n\n".join(filter(None, [*parts, estimate_text(self), self.gaps, printable(self.work)]))

    __repr__ = __str__
