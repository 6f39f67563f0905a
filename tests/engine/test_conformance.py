"""Every family against its own unbatched forward, on the GPU if there is one."""

import copy

import pytest
import torch
import transformers

from mmlu_fast import evaluate
from tests.engine.families import FAMILIES, PAGE, with_table
from tests.engine.head_sizes import with_real_heads
from tests.tiny import QUICK, assert_scores, logprobs_of, own_logprobs

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*(please report|doctor|the model has)")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Fresh:
    """Dynamic RoPE remembers its longest input, so each prompt gets a model that has seen none."""

    def __init__(self, model):
        self.model, self.config, self.device = model, model.config, model.device

    def __call__(self, **inputs):
        return copy.deepcopy(self.model)(**inputs)


@pytest.fixture(params=FAMILIES, ids=lambda family: family.name)
def family(request):
    if request.param.model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {request.param.model_type}")
    return with_real_heads(request.param)


def test_family_is_right_on_its_path(family, tokenizer):
    model = family.model().to(DEVICE)
    own = Fresh(model) if "dynamic" in family.name else model
    expected = own_logprobs(own, tokenizer)
    result = evaluate(model, tokenizer, pack_tokens=150, max_length=2048, **QUICK)
    assert_scores(result, expected)
    assert result.stats.path == family.path, result.stats.path_reason
    if family.without:
        other = own_logprobs(family.model(**family.without), tokenizer, limit=1)
        assert (other - expected[:: QUICK["limit"]]).abs().max() > 0.01


def test_family_scores_whole_choices(family, tokenizer):
    model = family.model().to(DEVICE)
    settings = QUICK | {"subjects": ["anatomy"], "limit": 2, "protocol": "continuation", "max_length": 2048}
    expected = own_logprobs(Fresh(model) if "dynamic" in family.name else model, tokenizer, **settings)
    assert_scores(evaluate(model, tokenizer, **settings), expected, 5e-4)  # sums over a dozen tokens


def test_bfloat16_keeps_the_path_and_errs_like_the_model_itself(family, tokenizer):
    narrow, fresh = (
        family.model().to(DEVICE, torch.bfloat16),
        Fresh if "dynamic" in family.name else lambda model: model,
    )
    exact, own = (own_logprobs(fresh(model), tokenizer) for model in (copy.deepcopy(narrow).float(), narrow))
    result = evaluate(narrow, tokenizer, max_length=2048, **QUICK)
    assert result.stats.path == family.path, result.stats.path_reason
    # Medians, since rounding may send one token to another expert. Of 32 values, two medians can be twice apart.
    assert (logprobs_of(result) - exact).abs().median() <= 2.5 * (own - exact).abs().median()


def test_the_documented_table_is_this_suites():
    assert with_table(PAGE.read_text()) == PAGE.read_text(), "run: python -m tests.engine.families"
