import os

import pytest

from tests.server.mock import Mock


@pytest.fixture
def mock(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "MMLU_FAST_API_KEY"))]:
        monkeypatch.delenv(name)
    server = Mock()
    yield server
    server.close()
