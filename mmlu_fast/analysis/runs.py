"""Finding saved runs."""

import os
from collections.abc import Iterable
from pathlib import Path

from mmlu_fast.analysis.lm_eval_samples import find_samples, read_samples
from mmlu_fast.errors import ResultError, warn
from mmlu_fast.results.record import Record
from mmlu_fast.results.storage import JOURNAL_FILE, RESULT_FILE, load_record

RunSource = Record | str | os.PathLike[str]


def load_run(source: str | os.PathLike[str]) -> Record:
    """One saved result, or the output of `lm_eval --log_samples`."""
    path = Path(source).expanduser()
    files = None if (path / RESULT_FILE).exists() else find_samples(path)
    return read_samples(files).record if files else load_record(path)


def load_runs(sources: RunSource | Iterable[RunSource], *, needs_all: bool = False) -> list[Record]:
    """Open Results, result folders, lm-eval's logs, and folders with result folders at any depth below them.

    An unfinished run among those is left out with a warning, or is an error if the caller `needs_all`.
    """
    results, seen = [], set()
    for source in [sources] if isinstance(sources, Record | str | os.PathLike) else sources:
        if isinstance(source, Record):
            results.append(source)
            continue
        for path in _result_files(Path(source).expanduser(), needs_all=needs_all):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                results.append(load_run(path))
    return results


def _result_files(path: Path, *, needs_all: bool) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / RESULT_FILE).exists() or (path / JOURNAL_FILE).exists():
        return [path / RESULT_FILE]
    finished = sorted(path.rglob(RESULT_FILE))
    started = (journal.with_name(RESULT_FILE) for journal in path.rglob(JOURNAL_FILE))
    unfinished = sorted(set(started) - set(finished))
    if not finished:
        return unfinished or [path]  # lm-eval's, or else load_record says what is wrong
    for file in unfinished:
        if needs_all:
            raise ResultError(
                f"the run in {file.parent} is unfinished. Run its command again to finish it, or name the others"
            )
        warn(f"the run in {file.parent} is unfinished and is left out. Run its command again to finish it")
    return finished
