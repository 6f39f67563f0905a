"""Every family against its own unbatched forward: resident, on the GPU if there is one, and streamed."""

import copy
import re
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.data import load_questions
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.engine.families import BY_NAME, FAMILIES, LENGTH_LIMIT, PAGE, with_table
from tests.engine.head_sizes import with_real_heads
from tests.tiny import QUICK, Remembering, logprobs_of, own_logprob, probs_of, saved

pytestmark = pytest.mark.filterwarnings(
    "error:self-check", "error:.*(please report|doctor|the model has)", "ignore:.*share no prefixes"
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# One of each kind of layer and path. The others take bfloat16 under `-m slow`.
QUICKLY_IN_BFLOAT16 = ("Llama, SmolLM2", "Gemma 2", "GPT-2", "gpt-oss", "DeepSeek-V3", "Qwen3.5", "Mamba2", "BART")


def prompts(*, limit, whole_choices=False):
    """QUICK's prompts, as questions whose choices are what is scored. One run can then have letters and whole texts."""
    data, protocol = load_questions("sample", subjects=QUICK["subjects"], limit=limit), PROTOCOLS["lm-eval"]
    return [
        {
            "question": protocol.prompt(question, list(map(protocol.turn, data.examples[question.subject][:2]))),
            "choices": list(question.choices if whole_choices else protocol.labels(question)),
            "answer": protocol.labels(question)[question.answer],
        }
        for question in data.questions
    ]


LETTERS = prompts(limit=4)
LETTERS_THEN_WHOLE_CHOICES = prompts(limit=3) + prompts(limit=4, whole_choices=True)[-1:]


def run(model, tokenizer, questions, **settings):
    as_they_are = {"protocol": {"question": "{{ question }}", "answer": "choice"}, "shots": 0, "data_as_is": True}
    return evaluate(model, tokenizer, data=questions, max_length=2048, progress=False, **as_they_are, **settings)


class Fresh:
    """Dynamic RoPE remembers its longest input, so each prompt gets a model that has seen none."""

    def __init__(self, model):
        self.model, self.config, self.device = model, model.config, model.device

    def __call__(self, **inputs):
        return copy.deepcopy(self.model)(**inputs)


@pytest.fixture(scope="module")
def own_scores(tokenizer):
    """Gives a model's log-probabilities for [questions, choices]. Each text is tokenised once for all families."""
    remembering = SimpleNamespace(encode=cache(tokenizer.encode), bos_token=tokenizer.bos_token)

    def scores(family, model, questions):
        model = Remembering(Fresh(model) if "dynamic" in family.name else model)
        pairs = [(row["question"], f" {choice}") for row in questions for choice in row["choices"]]
        return torch.tensor([own_logprob(model, remembering, *pair)[0] for pair in pairs]).view(len(questions), -1)

    return scores


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family.name)
def case(request, own_scores):
    family = with_real_heads(request.param)
    model = family.model().to(DEVICE)
    return SimpleNamespace(family=family, model=model, expected=own_scores(family, model, LETTERS_THEN_WHOLE_CHOICES))


def assert_conforms(result, case):
    assert result.stats.path == case.family.path, result.stats.path_reason
    for found, expected in ((logprobs_of(result), case.expected), (probs_of(result), case.expected.softmax(1))):
        torch.testing.assert_close(found[:-1], expected[:-1], atol=1e-4, rtol=0)
        torch.testing.assert_close(found[-1], expected[-1], atol=5e-4, rtol=0)  # sums over several tokens
    says_so = any("share no prefixes" in warning for warning in result.warnings)
    assert says_so == (case.family.path == "plain")
    if not says_so:
        assert result.stats.computed_tokens < 0.7 * result.stats.prompt_tokens


def test_resident(case, tokenizer, own_scores):
    assert_conforms(run(case.model, tokenizer, LETTERS_THEN_WHOLE_CHOICES, pack_tokens=150), case)
    if without := case.family.without:
        longest_two = slice(1, None, 4)
        other = own_scores(case.family, case.family.model(**without), LETTERS_THEN_WHOLE_CHOICES[longest_two])
        assert (other - case.expected[longest_two]).abs().max() > 0.01


def test_streamed_with_each_weight_read_once(case, tokenizer, tmp_path, never_resident, reads):
    folder = saved(case.model, tokenizer, tmp_path, max_shard_size="200KB")
    result = run(folder, tokenizer, LETTERS_THEN_WHOLE_CHOICES, device="cpu", max_memory="256MiB", pack_tokens=128)
    assert result.stats.streamed
    assert_conforms(result, case)
    waves = 2 if "either side" in case.family.exercised else 1  # long prompts have their own
    given_up = "cannot be continued" in case.family.exercised  # that path has read as far as the layer that shows it
    of_no_expert = [count for name, count in reads.items() if not re.search(r"expert|moe\.\w+_linear", name)]
    assert max(of_no_expert) == waves + given_up
    assert max(reads.values()) <= 2 * waves  # the check reads a first expert, to stand in for all


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICKLY_IN_BFLOAT16)) for name in BY_NAME]
)
def test_bfloat16_keeps_the_path_and_errs_like_the_model_itself(name, tokenizer, own_scores):
    family = with_real_heads(BY_NAME[name])
    model = family.model().to(DEVICE, torch.bfloat16)
    own, result = own_scores(family, model, LETTERS), run(model, tokenizer, LETTERS)
    exact = own_scores(family, model.float(), LETTERS)
    assert result.stats.path == family.path, result.stats.path_reason
    # Medians, since rounding may send one token to another expert. Of 32 values, two medians can be twice apart.
    assert (logprobs_of(result) - exact).abs().median() <= 2.5 * (own - exact).abs().median()


def test_the_prompts_are_on_either_side_of_the_length_limit(tokenizer):
    lengths = [len(tokenizer.encode(row["question"])) for row in LETTERS_THEN_WHOLE_CHOICES]
    assert min(lengths) <= LENGTH_LIMIT < max(lengths)


def test_the_documented_table_is_this_suites():
    assert with_table(PAGE.read_text()) == PAGE.read_text(), "run: python -m tests.engine.families"
