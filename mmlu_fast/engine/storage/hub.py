"""A shard on the hub, read by byte ranges at one commit, with nothing kept on disk."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from mmlu_fast.engine.storage.stored import FileTensor, Pieces, damaged, safetensor
from mmlu_fast.errors import ModelError

CONNECTIONS = 8
_MOST_BYTES = 2**23  # of one request
_MOST_GAP = 2**16  # between pieces that share a request
_MOST_HEADER = 10**8  # as in safetensors
_RETRIES = {"max_retries": 8, "max_wait_time": 60, "retry_on_status_codes": (408, 429, 500, 502, 503, 504)}
_EXPIRED = (400, 401, 403, 404, 410)  # storage hosts differ in what they answer to an old link
_RENEWALS = 2  # of the link, for one request


class _Link:
    """Where the hub keeps a file: usually a signed address on a storage host, which expires.

    The hub allows a few thousand look-ups in five minutes, so all of a file's requests share one.
    """

    def __init__(self, hub_url: str) -> None:
        self._hub_url, self._lock = hub_url, threading.Lock()
        self._url: str | None = None

    def get(self, span: str) -> Any:
        """The reply to a request for the bytes `first-last`."""
        refused = None
        for _ in range(1 + _RENEWALS):
            url = self._resolved(refused)
            is_on_hub = urlsplit(url)[:2] == urlsplit(self._hub_url)[:2]
            headers = build_hf_headers(token=None if is_on_hub else False)
            headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
            reply = http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, **_RETRIES)  # type: ignore[arg-type]
            if reply.status_code not in _EXPIRED:
                break
            refused = url
        return reply

    def _resolved(self, refused: str | None) -> str:
        with self._lock:
            if self._url is None or self._url == refused:  # otherwise another thread has renewed it
                # The look-up names no range, or the link may be signed for that range alone. Its Accept header
                # replaces the library's, which asks for the Xet protocol.
                found = get_hf_file_metadata(self._hub_url, headers={"Accept": "*/*"}, retry_on_errors=True)
                self._url = found.location
            return self._url


@dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    name: str

    @cached_property
    def _link(self) -> _Link:
        return _Link(hf_hub_url(self.repository, self.name, revision=self.commit))

    def tensors(self) -> dict[str, FileTensor]:
        """The tensors in its safetensors header, once it is known that the file holds them all."""
        first, size = self._fetch(0, 8)
        start, where = 8 + int.from_bytes(first, "little"), f"{self.name} of {self.repository}"
        if start > min(size, _MOST_HEADER):
            raise damaged(where, "its header is longer than the file")
        entries = json.loads(self._fetch(8, start)[0])
        entries.pop("__metadata__", None)
        tensors = {
            name: safetensor(
                name,
                dtype=entry["dtype"],
                shape=entry["shape"],
                span=entry["data_offsets"],
                file=self,
                data_start=start,
            )
            for name, entry in entries.items()
        }
        if (end := max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=start)) != size:
            raise damaged(where, f"it has {size:,} bytes, and its header calls for {end:,}")
        return tensors

    def read_into(self, pieces: Pieces) -> None:
        """Fetch the pieces in parallel. Large ones are split, and near neighbours share a request."""
        chunks = [
            (start + at, buffer.numpy()[at : at + _MOST_BYTES])
            for start, buffer in sorted(pieces, key=lambda piece: piece[0])
            for at in range(0, len(buffer), _MOST_BYTES)
        ]
        requests: list[list[tuple[int, np.ndarray]]] = []
        end = 0
        for start, buffer in chunks:
            if not requests or start - end > _MOST_GAP or start + len(buffer) - requests[-1][0][0] > _MOST_BYTES:
                requests.append([])
            requests[-1].append((start, buffer))
            end = start + len(buffer)
        with ThreadPoolExecutor(CONNECTIONS, "mmlu_fast-hub") as pool:
            list(pool.map(self._fill, requests))

    def announce(self, offset: int, size: int) -> None:
        pass

    def _fill(self, pieces: list[tuple[int, np.ndarray]]) -> None:
        first = pieces[0][0]
        content = self._fetch(first, max(start + len(buffer) for start, buffer in pieces))[0]
        for start, buffer in pieces:
            buffer[:] = np.frombuffer(content, np.uint8, len(buffer), start - first)

    def _fetch(self, start: int, stop: int) -> tuple[bytes, int]:
        """Those bytes, and the size of the whole file."""
        span = f"{start}-{stop - 1}"
        try:
            reply = self._link.get(span)
            hf_raise_for_status(reply)
            given, _, size = reply.headers.get("Content-Range", "").partition("/")
            if given != f"bytes {span}" or len(reply.content) != stop - start:
                raise ValueError(f"bytes {span} were asked for, and {given or 'the whole file'} came")
            return reply.content, int(size)
        except Exception as error:  # the HTTP library, and so the class of its errors, differs by version of the hub's
            reason = re.sub(r"(https?://[^\s?]+)\?[^\s']*", r"\1", str(error))  # a link's signature opens the file
            raise ModelError(
                f"cannot read {self.name} of {self.repository} from the hub: {reason}. With output, the same command "
                "goes on from the work that was saved"
            ) from None
