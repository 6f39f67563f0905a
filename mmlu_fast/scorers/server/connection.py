"""Requests to a server, through the openai package, which retries them and honours Retry-After."""

import json
import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from mmlu_fast.errors import ServerError, import_extra
from mmlu_fast.scorers.server.address import Server

openai = import_extra("openai", "server")

import anyio.from_thread  # noqa: E402  (openai brings it)

_Value = TypeVar("_Value")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class Refusal(ServerError):
    """The server answered, with a status other than success."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Connection:
    def __init__(self, server: Server, portal: Any) -> None:
        self._server, self._portal = server, portal
        # With no proxy and no redirect, nothing is contacted but the URL.
        http = openai.DefaultAsyncHttpxClient(
            follow_redirects=False, trust_env=False, verify=ssl.create_default_context()
        )
        self.client = openai.AsyncOpenAI(
            base_url=server.url,
            api_key=server._key or "none",
            timeout=openai.Timeout(server.timeout, connect=min(server.timeout, 10)),
            max_retries=server.retries,
            http_client=http,
        )

    def start(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Run a coroutine on the connection's own thread."""
        return self._portal.start_task_soon(work, *arguments)

    async def request(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], _Value]) -> _Value:
        """What `read` makes of the reply's JSON. No error of the library's is chained, since it may quote the key."""
        server, url = self._server, self._server.url + path
        retries = server.retries if body else min(server.retries, 2)  # a wrong address has to show quickly
        for attempt in range(retries + 1):
            await anyio.sleep(min(0.25 * (2**attempt - 1), 8))
            try:
                how = {"cast_to": str, "options": {"max_retries": retries - attempt}}
                # The library's time-out is for silence, and a reply that trickles in is never silent.
                with anyio.fail_after((server.timeout + 120) * (retries + 1)):
                    text = await (self.client.post(path, body=body, **how) if body else self.client.get(path, **how))
            except openai.APIStatusError as error:
                status, reason = error.status_code, self._hidden(_reason(error.response.text))
                advice = {401: _KEY, 403: _KEY, 429: ". Lower the concurrency, or try later"}.get(status, "")
                advice = ". Redirects are not followed, so give the final URL" if 300 <= status < 400 else advice
                failure: ServerError = Refusal(f"{url} answers {status}: {reason}{advice}", status, reason)
                break
            except (openai.APITimeoutError, TimeoutError):
                failure = ServerError(f"{url} gives no answer within {server.timeout:g} s (timeout)")
                break
            except openai.APIConnectionError as error:
                failure = ServerError(f"the connection to {url} fails: {self._hidden(str(error.__cause__ or error))}")
                break
            try:
                return read(json.loads(text))
            except _MALFORMED:
                failure = ServerError(f"the reply of {url} is cut short or is not the API's: {self._hidden(text)!r}")
        raise failure

    def _hidden(self, text: str) -> str:
        return (text.replace(self._server._key, "[the key]") if self._server._key else text)[:400]


_KEY = ". Give its key as api_key, or in OPENAI_API_KEY"


@contextmanager
def connected(server: Server) -> Iterator[Connection]:
    """Leaving it cancels whatever is still open. Its thread lets it work beside a notebook's event loop."""
    with anyio.from_thread.start_blocking_portal() as portal:
        connection = Connection(server, portal)
        try:
            yield connection
        finally:
            portal.call(connection.client.close)
            portal.call(portal.stop, True)


def _reason(text: str) -> str:
    try:
        found = json.loads(text)
        found = found.get("error") or found
        return found if isinstance(found, str) else str(found["message"])
    except _MALFORMED:
        return " ".join(text.split())
