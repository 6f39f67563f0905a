import pytest

from mmlu_fast.engine.memory.plan import TooSmall


@pytest.fixture
def never_resident(monkeypatch):
    """A tiny model's whole prompts take more memory than its weights, so no budget makes those paths stream it."""

    def refuse(*_):
        raise TooSmall(2**40)

    monkeypatch.setattr("mmlu_fast.engine.placement.plan_resident", refuse)
