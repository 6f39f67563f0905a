import gc
import os
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.simulated_gpu import simulated_gpu

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """The libraries' millions of objects would make each of the many `gc.collect()` calls take most of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder with the real questions (mmlu/) and the peers' answers (reference/)."""
    folder = os.environ.get("MMLU_FAST_SHARED")
    if not folder or not Path(folder, "mmlu").is_dir():
        pytest.skip("needs the real questions: set MMLU_FAST_SHARED to a folder holding mmlu/ and reference/")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def pretrained():
    """Passes a hub model's name through, once it is known that the model can be had."""
    from huggingface_hub import hf_hub_download

    def available(name):
        try:
            hf_hub_download(name, "config.json")
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
        return name

    return available


@pytest.fixture
def simulate():
    """Starts a simulated GPU, which lasts for the test and fails it on a race."""
    if torch.cuda.is_available():
        pytest.skip("simulates a GPU; hide the real one with CUDA_VISIBLE_DEVICES=")
    pytest.importorskip("triton")
    started = []
    with ExitStack() as stack:
        yield lambda **how: started.append(stack.enter_context(simulated_gpu(**how))) or started[-1]
        gc.collect()
    assert not [race for gpu in started for race in gpu.races]


@pytest.fixture
def gpu(request):
    """The real GPU where there is one, and a simulated one elsewhere."""
    if not torch.cuda.is_available():
        request.getfixturevalue("simulate")()
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def tokenizer():
    from tests.tiny import make_tokenizer

    return make_tokenizer()


@pytest.fixture
def llama():
    from tests.tiny import make_model

    return make_model("llama")


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory, tokenizer):
    from tests.tiny import make_model, saved

    return saved(make_model("llama"), tokenizer, tmp_path_factory.mktemp("llama"))


@pytest.fixture
def only_in_stored_size(monkeypatch):
    """A tiny model's weights are too small a part of a run for any budget to decide that they stay quantised."""
    from mmlu_fast.engine import plan

    def too_large(engine, **options):
        size, loading_bytes = resident_size(engine, **options)
        return replace(size, weights=2**50), loading_bytes

    resident_size = plan._resident_size
    monkeypatch.setattr(plan, "_resident_size", too_large)


@pytest.fixture
def never_resident(monkeypatch):
    """A tiny model's whole prompts take more memory than its weights, so no budget makes some paths stream it."""
    from mmlu_fast.engine.memory.planner import Planner, TooSmall

    def refuse(*_, **__):
        raise TooSmall(2**40)

    monkeypatch.setattr(Planner, "resident", refuse)


@pytest.fixture
def reads(monkeypatch):
    """How often each tensor of a layer is read from its start."""
    from mmlu_fast.engine.storage.stored import LocalFile, read_header

    counts, own = Counter(), LocalFile.read_into

    def read_into(self, pieces):
        layers = {t.offset: t.name for t in headers(self.path).values() if re.search(r"\.\d+\.", t.name)}
        counts.update(layers[start] for start, _ in pieces if start in layers)
        own(self, pieces)

    headers = cache(read_header)
    monkeypatch.setattr(LocalFile, "read_into", read_into)
    return counts
