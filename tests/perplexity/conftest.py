from types import SimpleNamespace

import pytest

from tests.evaluation.test_reference import loads, nudged  # noqa: F401
from tests.tiny import make_model, saved


@pytest.fixture(scope="session")
def family(tmp_path_factory, tokenizer):
    """A base model and two variants of it, loaded and as folders. A test must change none of them."""
    root, base = tmp_path_factory.mktemp("family"), make_model("llama")
    models = {"base": base, "near": nudged(base, 0.01), "far": nudged(base, 0.2)}
    folders = {name: str(saved(model, tokenizer, root / name)) for name, model in models.items()}
    return SimpleNamespace(**models, folders=SimpleNamespace(**folders))
