"""Where a served model is, and how hard to try it."""

import math
import os
from numbers import Real
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mmlu_fast.errors import UsageError, check_count


class Server:
    """An OpenAI-compatible server, to give to `evaluate` as its model.

    Args:
        url: up to and including `/v1`.
        model: its name there; by default the only one that the server lists.
        api_key: by default `MMLU_FAST_API_KEY`. `OPENAI_API_KEY` comes first for OpenAI's own host and for
            `OPENAI_BASE_URL`, and goes nowhere else. No key is saved or printed.
        concurrency: how many requests are open at once.
        timeout: seconds for each attempt at a request.
        retries: further attempts after a time-out, a broken connection or reply, a 429 or a server's error.
        proxy: the URL of an HTTP proxy to go through, which may hold a login. The environment's is never used.
    """

    url: str
    model: str | None
    concurrency: int
    timeout: float
    retries: int
    _key: str
    _proxy: str | None
    _gets_openai_settings: bool  # the OPENAI_* variables are meant for it

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        concurrency: int = 8,
        timeout: float = 600,
        retries: int = 6,
        proxy: str | None = None,
    ) -> None:
        # Neither URL is quoted, since it may hold a secret.
        if _endpoint(url) is None:
            raise UsageError("a server's URL looks like http://localhost:8000/v1")
        if proxy is not None and _endpoint(proxy) is None:
            raise UsageError("a proxy's URL looks like http://proxy.example:3128")
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise UsageError("the URL is saved with the result, so it cannot hold a login or a query; pass api_key")
        if model is not None and not (isinstance(model, str) and model.strip()):
            raise UsageError(f"the served model's name must be some text, not {model!r}")
        check_count("concurrency", concurrency or 0)
        check_count("retries", -1 if retries is None else retries, least=0)
        if not (isinstance(timeout, Real) and 0 < float(timeout) < math.inf):
            raise UsageError(f"timeout must be a number of seconds, not {timeout!r}")
        self._proxy, self._gets_openai_settings = proxy, _gets_openai_settings(url)
        openai_key = os.environ.get("OPENAI_API_KEY") if self._gets_openai_settings else None
        key = (openai_key or os.environ.get("MMLU_FAST_API_KEY", "")) if api_key is None else api_key
        if not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
            raise UsageError("the API key must be one line of ASCII text")
        self.url, self.model, self._key = url.rstrip("/"), model, key.strip()
        self.concurrency, self.timeout, self.retries = int(concurrency), float(timeout), int(retries)

    def __repr__(self) -> str:
        return f"Server({self.url!r}, {self.model!r})"


class _Endpoint(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str


def _endpoint(url: Any) -> _Endpoint | None:
    """The parts of an HTTP URL, in one spelling; None for anything else."""
    if not (is_url(url) and url.isprintable()) or "\\" in url:  # parsers disagree on where a backslash ends the host
        return None
    try:
        parts = urlsplit(url)
        port = {"http": 80, "https": 443}[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        return None
    return _Endpoint(parts.scheme, parts.hostname, port, parts.path.rstrip("/")) if parts.hostname and port else None


def _gets_openai_settings(url: str) -> bool:
    endpoint = _endpoint(url)
    assert endpoint
    is_openai = endpoint.scheme == "https" and f".{endpoint.host}".endswith(".api.openai.com")  # or one of its regions
    return is_openai or endpoint == _endpoint(os.environ.get("OPENAI_BASE_URL"))


def is_url(model: Any) -> bool:
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


def as_server(model: Any) -> Server | None:
    return model if isinstance(model, Server) else Server(model) if is_url(model) else None
