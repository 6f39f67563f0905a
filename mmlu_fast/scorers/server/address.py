"""Where a served model is, and how hard to try it."""

import math
import os
from numbers import Real
from typing import Any
from urllib.parse import urlsplit

from mmlu_fast.errors import UsageError, check_count


class Server:
    """An OpenAI-compatible server, to give to `evaluate` as its model.

    Args:
        url: up to and including `/v1`.
        model: its name there; by default the only one that the server lists.
        api_key: by default `OPENAI_API_KEY`. It is never saved or printed.
        concurrency: how many requests are open at once.
        timeout: seconds for each attempt at a request.
        retries: further attempts after a time-out, a broken connection or reply, a 429 or a server's error.
    """

    url: str
    model: str | None
    concurrency: int
    timeout: float
    retries: int
    _key: str

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        concurrency: int = 8,
        timeout: float = 600,
        retries: int = 6,
    ) -> None:
        try:
            parts = urlsplit(url)
            sound = is_url(url) and parts.hostname and parts.port != 0 and url.isprintable()
        except (ValueError, TypeError, AttributeError):
            sound = False
        if not sound:  # it is not quoted, since it may hold a secret
            raise UsageError("a server's URL looks like http://localhost:8000/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise UsageError("the URL is saved with the result, so it cannot hold a login or a query; pass api_key")
        if model is not None and not (isinstance(model, str) and model.strip()):
            raise UsageError(f"the served model's name must be some text, not {model!r}")
        check_count("concurrency", concurrency or 0)
        check_count("retries", -1 if retries is None else retries, least=0)
        if not (isinstance(timeout, Real) and 0 < float(timeout) < math.inf):
            raise UsageError(f"timeout must be a number of seconds, not {timeout!r}")
        key = os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key
        if not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
            raise UsageError("the API key must be one line of ASCII text")
        self.url, self.model, self._key = url.rstrip("/"), model, key.strip()
        self.concurrency, self.timeout, self.retries = int(concurrency), float(timeout), int(retries)

    def __repr__(self) -> str:
        return f"Server({self.url!r}, {self.model!r})"


def is_url(model: Any) -> bool:
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


def as_server(model: Any) -> Server | None:
    return model if isinstance(model, Server) else Server(model) if is_url(model) else None
