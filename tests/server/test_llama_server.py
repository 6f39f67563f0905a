"""SmolLM2 behind a real server gives the local run's answers."""

import pytest
import torch
import transformers

from mmlu_fast import compare, evaluate
from mmlu_fast.errors import ServerError
from tests.server.llama_server import served
from tests.tiny import QUICK, probs_of

pytest.importorskip("openai")

SETTINGS = QUICK | {"limit": 2}


@pytest.fixture(scope="module")
def both(pretrained, tmp_path_factory):
    name = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with served(model, tokenizer, tmp_path_factory.mktemp("server"), "-c", "512", "-np", "2") as url:
        yield url, model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"chat": True},
        {"chat": True, "shots": 0, "protocol": {"question": "{{ question }}", "assistant_start": "I pick"}},
    ],
    ids=["completions", "chat", "a start for the answer"],
)
@pytest.mark.filterwarnings("ignore:.*not among the server's top")
def test_its_probabilities_are_the_local_runs(both, settings):
    if "protocol" in settings:
        options = "{% for label, choice in options %}\n{{ label }}. {{ choice }}{% endfor %}\nPick a letter."
        settings = settings | {"protocol": settings["protocol"] | {"question": "{{ question }}" + options}}
    remote, local = (evaluate(model, **SETTINGS | settings) for model in both)
    torch.testing.assert_close(probs_of(remote), probs_of(local), atol=0.02, rtol=0)
    assert remote.model.parameters == local.model.parameters and compare(local, remote).count == 4
    assert settings or remote.stats.prompt_tokens == local.stats.prompt_tokens > remote.stats.computed_tokens


@pytest.mark.filterwarnings("ignore:.*count as wrong")
def test_it_reasons_as_the_local_model_does(both):
    settings = SETTINGS | {"protocol": "cot", "chat": True, "shots": 0, "limit": 1, "max_new_tokens": 6}
    remote, local = (evaluate(model, **settings).questions for model in both)
    assert [(q.generation, q.cut_off) for q in remote] == [(q.generation, q.cut_off) for q in local]


def test_a_long_prompt_loses_shots_or_is_named(both):
    settings = SETTINGS | {"subjects": ["anatomy"], "limit": 1, "shots": 5, "system_prompt": "word " * 130}
    with pytest.raises(ServerError, match="anatomy row 0 is too long for the server"):
        evaluate(both[0], **settings)
    with pytest.warns(UserWarning, match="1 of 1 prompts were shortened"):
        assert evaluate(both[0], protocol="original", **settings).stats.prompt_tokens <= 256
