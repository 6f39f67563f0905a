"""A shard on the hub, read by byte ranges at one commit, with nothing kept on disk."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from mmlu_fast.engine.storage.stored import FileTensor, Pieces, damaged, safetensor
from mmlu_fast.errors import ModelError

CONNECTIONS = 8
_MOST_BYTES = 2**23  # of one request
_MOST_GAP = 2**16  # between pieces that share a request
_MOST_HEADER = 10**8  # as in safetensors
_RETRIES = {"max_retries": 8, "max_wait_time": 60, "retry_on_status_codes": (408, 429, 500, 502, 503, 504)}


class HubFile(NamedTuple):
    repository: str
    commit: str
    name: str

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
        url, span = hf_hub_url(self.repository, self.name, revision=self.commit), f"{start}-{stop - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        try:
            reply = http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, **_RETRIES)  # type: ignore[arg-type]
            hf_raise_for_status(reply)
            given, _, size = reply.headers.get("Content-Range", "").partition("/")
            if given != f"bytes {span}" or len(reply.content) != stop - start:
                raise ValueError(f"bytes {span} were asked for, and {given or 'the whole file'} came")
            return reply.content, int(size)
        except Exception as error:  # the HTTP library, and so the class of its errors, differs by version of the hub's
            raise ModelError(
                f"cannot read {self.name} of {self.repository} from the hub: {error}. With output, the same command "
                "goes on from the work that was saved"
            ) from error
