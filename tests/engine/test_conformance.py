"""Every family against its own unbatched forward."""

import copy

import pytest
import transformers

from mmlu_fast import evaluate
from tests.engine.families import FAMILIES, PAGE, with_table
from tests.tiny import QUICK, assert_scores, own_logprobs

pytestmark = pytest.mark.filterwarnings("error:self-check")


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
    return request.param


def test_family_is_right_on_its_path(family, tokenizer):
    model = family.model()
    own = Fresh(model) if "dynamic" in family.name else model
    expected = own_logprobs(own, tokenizer)
    result = evaluate(model, tokenizer, pack_tokens=150, max_length=2048, **QUICK)
    assert_scores(result, expected)
    assert result.stats.path == family.path, result.stats.path_reason
    if family.without:
        other = own_logprobs(family.model(**family.without), tokenizer, limit=1)
        assert (other - expected[:: QUICK["limit"]]).abs().max() > 0.01


def test_family_scores_whole_choices(family, tokenizer):
    model = family.model()
    settings = QUICK | {"subjects": ["anatomy"], "limit": 2, "protocol": "continuation", "max_length": 2048}
    expected = own_logprobs(Fresh(model) if "dynamic" in family.name else model, tokenizer, **settings)
    assert_scores(evaluate(model, tokenizer, **settings), expected, 5e-4)  # sums over a dozen tokens


def test_bfloat16_keeps_the_path(family, tokenizer):
    result = evaluate(family.model().bfloat16(), tokenizer, max_length=2048, **QUICK)
    assert result.stats.path == family.path, result.stats.path_reason


def test_the_documented_table_is_this_suites():
    assert with_table(PAGE.read_text()) == PAGE.read_text(), "run: python -m tests.engine.families"
