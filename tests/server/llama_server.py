"""llama.cpp's own server on loopback, with a model written as an F32 GGUF."""

import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest
import torch

from tests.gguf_files import write_gguf


@contextmanager
def served(model, tokenizer, folder, *flags, rule="smollm"):
    """Its URL."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on the PATH")
    path = write_gguf(model, tokenizer, folder / "model.gguf", rule=rule)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", path, "--port", str(port), "-t", str(torch.get_num_threads()), *flags]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 60
            while not _is_up(port):
                assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_up(port):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health"):
            return True
    except OSError:
        return False
