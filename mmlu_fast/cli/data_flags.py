"""The flags that say which questions to score. They import nothing heavy, to keep --help instant."""

import argparse
from typing import Any


def _number(text: str) -> float:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a count such as 1000 or a fraction such as 0.1, not {text!r}"
        ) from None


_SELECTION: dict[str, dict[str, Any]] = {
    "data": {
        "default": "cais/mmlu",
        "help": "a hub data set, a folder, an archive, a file, or 'sample' (default: %(default)s)",
    },
    "split": {"default": "test", "help": "test, validation or dev (default: %(default)s)"},
    "subjects": {"metavar": "A,B", "help": "subjects or categories, separated by commas (default: all)"},
    "limit": {"type": int, "metavar": "N", "help": "only the first N questions of each subject"},
    "subset": {
        "type": _number,
        "metavar": "N",
        "help": "so many questions, or such a fraction, from each subject in proportion",
    },
    "seed": {"type": int, "default": 0, "help": "for --subset and for shuffled choices (default: %(default)s)"},
    "shots_data": {"metavar": "DATA", "help": "where the shots come from (default: the data's dev split)"},
    "data_revision": {"metavar": "REVISION", "help": "a hub data set's commit, tag or branch"},
    "language": {"help": "for Global-MMLU and MMMLU, such as de"},
    "sound_only": {"action": "store_true", "help": "only the questions that MMLU-Redux found sound"},
    "data_as_is": {
        "action": "store_true",
        "help": "score the data as it is, even if it gives its answers away or a part may be missing",
    },
}
_READING: dict[str, dict[str, Any]] = {
    "answer_base": {"type": int, "choices": (0, 1), "help": "the number that stands for the first choice"},
    "answer_format": {"choices": ("letter", "text"), "help": "whether answers are letters or choices' texts"},
    "columns": {"metavar": "ROLE=NAME,...", "help": "as in question=Frage,choices=Eins+Zwei,answer=Richtig"},
    "header": {"action": argparse.BooleanOptionalAction, "help": "whether the table has a header row"},
    "ragged_rows": {"action": "store_true", "help": "rows without a header vary in their number of choices"},
    "skip_bad_rows": {
        "action": "store_true",
        "help": "leave out rows that cannot be read, and list them in the result",
    },
    "delimiter": {"metavar": "CHARACTER", "help": "the separator in a text file, or 'tab'"},
    "encoding": {"help": "of a text file, such as cp1251"},
    "sheet": {"metavar": "NAME", "help": "the workbook's sheet of questions"},
    "shots_sheet": {"metavar": "NAME", "help": "the sheet to read from --shots-data"},
}


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    groups = {"questions": _SELECTION, "reading your own files (needed only when a message asks)": _READING}
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for name, details in flags.items():
            keywords: dict[str, Any] = {"default": None, **details}
            group.add_argument("--" + name.replace("_", "-"), **keywords)


def data_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as keyword arguments for `evaluate` or `load_questions`; None where one was not given."""
    return {name: getattr(args, name) for name in (*_SELECTION, *_READING)}
