"""Runs that stop half-way, and what they leave in their folders."""

import pytest

from mmlu_fast import evaluate
from mmlu_fast.results.journal import Journal


def interrupt(*args, after=3, **settings):
    """Run an evaluation that is stopped by Ctrl-C `after` it has saved so many times."""
    own, calls = Journal.append, []

    def append(journal, answers):
        own(journal, answers)
        calls.append(1)
        if len(calls) == after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", append)
        evaluate(*args, **settings)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
