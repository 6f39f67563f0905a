"""Requests to a server, through the openai package, which retries them and honours Retry-After."""

import json
import re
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
# The codes of Azure's filter and OpenAI's, and the words of gateways that pass on only the message.
_CONTENT_FILTER = re.compile(r"content.?(filter|policy|management.policy)|violating our usage policy", re.I)
_GIVE_THE_KEY = (
    ". Give its key as api_key, or in MMLU_FAST_API_KEY; OPENAI_API_KEY goes only to OpenAI and to OPENAI_BASE_URL"
)
_ADVICE = {401: _GIVE_THE_KEY, 403: _GIVE_THE_KEY, 429: ". Lower the concurrency, or try later"}


class Refusal(ServerError):
    """The server answered, with a status other than success."""

    def __init__(self, message: str, status: int, reason: str, *, by_content_filter: bool) -> None:
        super().__init__(message)
        self.status, self.reason, self.by_content_filter = status, reason, by_content_filter


class Connection:
    def __init__(self, server: Server, portal: Any) -> None:
        self._server, self._portal = server, portal
        # With no redirect and no proxy from the environment, nothing is contacted but what the caller named.
        http = openai.DefaultAsyncHttpxClient(
            follow_redirects=False,
            trust_env=False,
            proxy=server._proxy,
            verify=ssl.create_default_context(),
            event_hooks={"request": [] if server._gets_openai_settings else [self._send_only_our_headers]},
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
                failure: ServerError = self._refusal(url, error)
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

    async def _send_only_our_headers(self, request: Any) -> None:
        """The library adds headers from OPENAI_* variables, under any name, and has no switch for that."""
        request.headers.clear()
        request.headers["Host"] = request.url.netloc.decode()
        request.headers["Accept"] = "application/json"
        request.headers["User-Agent"] = "mmlu-fast"
        request.headers["Authorization"] = f"Bearer {self._server._key or 'none'}"
        if request.content:
            request.headers["Content-Type"] = "application/json"
            request.headers["Content-Length"] = str(len(request.content))

    def _refusal(self, url: str, error: Any) -> Refusal:
        status, reason = error.status_code, self._hidden(_reason(error.response.text))
        is_redirect = 300 <= status < 400
        advice = ". Redirects are not followed, so give the final URL" if is_redirect else _ADVICE.get(status, "")
        filtered = status in (400, 403, 422, 451) and bool(_CONTENT_FILTER.search(f"{error.code} {reason}"))
        return Refusal(f"{url} answers {status}: {reason}{advice}", status, reason, by_content_filter=filtered)

    def _hidden(self, text: str) -> str:
        return (text.replace(self._server._key, "[the key]") if self._server._key else text)[:400]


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
