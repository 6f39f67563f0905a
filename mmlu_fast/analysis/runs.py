"""Finding saved runs."""

import os
from collections.abc import Iterable
from pathlib import Path

from mmlu_fast.errors import warn
from mmlu_fast.results.record import Record
from mmlu_fast.results.storage import JOURNAL_FILE, RESULT_FILE, load_record

RunSource = Record | str | os.PathLike[str]


def load_runs(sources: RunSource | Iterable[RunSource]) -> list[Record]:
    """Open Results, result folders, and folders with result folders at any depth below them."""
    results, seen = [], set()
    for source in [sources] if isinstance(sources, Record | str | os.PathLike) else sources:
        if isinstance(source, Record):
            results.append(source)
            continue
        for path in _result_files(Path(source).expanduser()):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                results.append(load_record(path))
    return results


def _result_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / RESULT_FILE).exists() or (path / JOURNAL_FILE).exists():
        return [path / RESULT_FILE]
    finished = sorted(path.rglob(RESULT_FILE))
    started = (journal.with_name(RESULT_FILE) for journal in path.rglob(JOURNAL_FILE))
    unfinished = sorted(set(started) - set(finished))
    if not finished:
        return unfinished or [path / RESULT_FILE]  # load_record says what is wrong with either
    for file in unfinished:
        warn(f"the run in {file.parent} is unfinished and is left out. Run its command again to finish it")
    return finished
