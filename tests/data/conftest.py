import os
import socket
import threading
import warnings

import pytest

from mmlu_fast.errors import MMLUFastWarning
from tests.data.stand_in_hub import StandInHub


@pytest.fixture(autouse=True)
def no_unexpected_warnings():
    with warnings.catch_warnings(action="error", category=MMLUFastWarning):
        yield


@pytest.fixture(autouse=True)
def allowed_addresses(monkeypatch):
    """The only addresses that a test may look up or connect to. Fixtures add the servers that they start."""
    allowed = set()
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def check(address):
        if tuple(address[:2]) not in allowed:
            pytest.fail(f"a test tried to reach {address}")

    def guarded_connect(self, address):
        check(address)
        return connect(self, address)

    def guarded_look_up(host, port, *args, **kwargs):
        check((host, port))
        return look_up(host, port, *args, **kwargs)

    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    return allowed


@pytest.fixture
def hub(monkeypatch, tmp_path, allowed_addresses):
    from huggingface_hub import close_session, constants

    server = StandInHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    allowed_addresses.add(server.server_address)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    close_session()
    yield server
    close_session()
    server.shutdown()
    server.server_close()


@pytest.fixture
def save(tmp_path):
    def write(data, name="quiz.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write
