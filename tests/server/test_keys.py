"""Which secrets go where. Every value is made up, and nothing is contacted but mocks on loopback."""

import base64
import json

import pytest

from mmlu_fast import Server, evaluate
from mmlu_fast.cli import main
from tests.server.mock import Mock
from tests.server.test_server import ONE

OPENAI_SETTINGS = {
    "OPENAI_API_KEY": "secret-key",
    "OPENAI_ADMIN_KEY": "secret-admin",
    "OPENAI_ORG_ID": "secret-organisation",
    "OPENAI_PROJECT_ID": "secret-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway-Key: secret-gateway\nUser-Agent: secret-agent",
}


@pytest.fixture(autouse=True)
def openai_settings(mock, monkeypatch):
    for name, value in OPENAI_SETTINGS.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("variable", "argument", "sent"), [("", None, "none"), ("ours", None, "ours"), ("ours", "given", "given")]
)
def test_another_server_gets_none_of_openais_settings(mock, monkeypatch, variable, argument, sent):
    monkeypatch.setenv("MMLU_FAST_API_KEY", variable)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: secret-gateway\nAuthorization: Bearer secret-other")
    evaluate(Server(mock.url, api_key=argument), **ONE)
    seen = [*mock.listing_headers, *mock.headers]
    assert len(seen) == 2 and {headers["Authorization"] for headers in seen} == {f"Bearer {sent}"}
    assert not any("secret" in str(headers) for headers in seen)


def test_openai_base_url_gets_them(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", mock.url + "/")
    evaluate(mock.url, **ONE)
    assert mock.headers[0]["Authorization"] == "Bearer secret-key"
    assert mock.headers[0]["OpenAI-Organization"] == "secret-organisation"


@pytest.mark.parametrize(
    ("url", "gets_them"),
    [
        ("https://api.openai.com/v1", True),
        ("HTTPS://API.openai.com:443/v1/", True),
        ("https://eu.api.openai.com/v1", True),
        ("https://gateway.example:443/team/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("https://host.example/api.openai.com/v1", False),
        ("http://gateway.example/team/v1", False),
        ("https://gateway.example:8443/team/v1", False),
        ("https://gateway.example/other/v1", False),
    ],
)
def test_only_openais_host_and_its_base_url_are_given_them(monkeypatch, url, gets_them):
    """Making a Server contacts nothing."""
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/team/v1")
    server = Server(url)
    assert (server._key, server._gets_openai_settings) == ("secret-key" if gets_them else "", gets_them)


def test_a_proxy_is_used_when_it_is_named_and_its_login_is_not_saved(mock, tmp_path, capsys):
    proxy = Mock()  # it answers by itself, and passes nothing on
    address = proxy.url.removesuffix("/v1").replace("//", "//me:secret-login@")
    try:
        flags = ["--data", "sample", "--subjects", "anatomy", "--limit", "1", "--output", str(tmp_path)]
        assert main(["run", mock.url, "--served-model", "toy", "--proxy", address, *flags]) == 0
    finally:
        proxy.close()
    assert (len(proxy.bodies), mock.bodies) == (1, []) and proxy.headers[0]["Host"] in mock.url
    assert proxy.headers[0]["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:secret-login").decode()
    shown = [*capsys.readouterr(), (tmp_path / "result.json").read_text(), repr(Server(mock.url, proxy=address))]
    assert "secret" not in json.dumps(shown)
