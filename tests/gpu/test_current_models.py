"""Mixtures, hybrids and heads of 512 on the simulated device, through their Triton kernels."""

import csv
import inspect

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from mmlu_fast import evaluate
from mmlu_fast.engine.memory.experts import StreamedExperts
from mmlu_fast.kernels import delta_rule_chunks, tuning
from mmlu_fast.kernels.tuning import Tile
from tests.engine.families import FAMILIES
from tests.engine.head_sizes import with_real_heads
from tests.gpu.test_fallbacks import quietly, spoil
from tests.tiny import QUICK, VOCABULARY, assert_scores, own_logprobs

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*(doctor|please report)")
BY_NAME = {family.name: family for family in FAMILIES}
FEW = {"subjects": ["anatomy"], "limit": 2, "shots": 1}
SHORTEST_SUBJECT = "global_facts"

LAYER_KERNELS = {"_rms_norm_kernel", "_rotary_kernel", "_tree_attention_kernel"}
EXPERT_KERNELS = {"_grouped_matmul_kernel", "_combine_routes_kernel"}
DELTA_KERNELS = {f"_delta_{name}_kernel" for name in ("convolution", "chunk", "recurrence")}
ONE_KV_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}

# The interpreter's time goes by the number of programs, and not by their size. tests/kernels has the real tiles.
LARGE_TILES = {
    **dict.fromkeys(("rms_norm", "rotary", "gated_activation"), Tile(columns=2**17)),
    **{f"attention, {size}": Tile(rows=512, columns=256, block_k=256) for size in (64, 128, 256, 512)},
    "experts": Tile(rows=1024, columns=64, block_k=32),
    "delta rule": Tile(rows=64, columns=128),
}


@pytest.fixture(scope="module")
def word_tokenizer(shared):
    """A token for each of the subject's commonest words, which keeps its prompts short."""
    with open(shared / "mmlu" / "test" / f"{SHORTEST_SUBJECT}_test.csv", encoding="utf-8", newline="") as file:
        texts = [" ".join(row) for row in csv.reader(file)]
    inner = Tokenizer(models.WordLevel(unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = ["<pad>", "<s>", "</s>", "<unk>"]
    trainer = trainers.WordLevelTrainer(vocab_size=VOCABULARY, special_tokens=special, show_progress=False)
    inner.train_from_iterator([*texts, "A. B. C. D. Answer: " * len(texts)], trainer)
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fewer_heads", "kernels"),
    [
        ("Qwen3-MoE", ONE_KV_HEAD, EXPERT_KERNELS),
        ("gpt-oss", ONE_KV_HEAD, EXPERT_KERNELS),
        ("Qwen3.5", {"linear_num_value_heads": 1}, DELTA_KERNELS | {"_gated_activation_kernel"}),
        ("Gemma 4, dense", {}, {"_gated_activation_kernel"}),
    ],
    ids=["Qwen3-MoE", "gpt-oss", "Qwen3.5", "Gemma 4"],
)
def test_a_whole_subject_interpreted_has_the_models_answers(
    shared, word_tokenizer, simulate, monkeypatch, name, fewer_heads, kernels
):
    monkeypatch.setitem(tuning.DEFAULTS, "least", tuning.DEFAULTS["hopper"] | LARGE_TILES)  # float32's
    monkeypatch.setattr(delta_rule_chunks, "_CONVOLUTION_VALUES", 2**17)
    model = with_real_heads(BY_NAME[name]).model(**fewer_heads)
    settings = {"data": shared / "mmlu", "subjects": [SHORTEST_SUBJECT], "limit": None, "shots": 1}
    expected = own_logprobs(model, word_tokenizer, **settings)

    gpu = simulate(interpret=True)
    result = evaluate(model.cuda(), word_tokenizer, pack_tokens=2048, **QUICK | settings)
    assert (result.stats.path, len(result.questions)) == ("fused", 100)
    assert result.stats.computed_tokens > 2048 and set(gpu.launches) >= LAYER_KERNELS | kernels
    assert_scores(result, expected, 5e-4)
    assert [question.prediction for question in result.questions] == expected.argmax(1).tolist()


@pytest.mark.parametrize(
    ("name", "kernel", "function"),
    [
        ("Qwen3-MoE", "_grouped_matmul_kernel", "grouped_experts"),
        ("Qwen3.5", "_delta_recurrence_kernel", "gated_delta_rule"),
    ],
)
def test_a_wrong_kernel_is_caught_at_its_first_use(tokenizer, simulate, monkeypatch, name, kernel, function):
    def change(launched, _, right):
        return [right[0].roll(1, -1), *right[1:]] if launched == kernel else right

    model = BY_NAME[name].model()
    expected = own_logprobs(model, tokenizer, **FEW)
    simulate()
    spoil(monkeypatch, change)
    result = quietly(model.cuda(), tokenizer, pack_tokens=64, **FEW)
    assert {message.partition(":")[0] for message in result.warnings if "is off by" in message} == {function}
    assert result.stats.path == "fused"
    assert_scores(result, expected)


def test_streamed_experts_take_no_more_matmuls_or_waits_when_there_are_more(tokenizer, simulate, never_resident):
    gpu, counts = simulate(), []
    for experts in (4, 4, 8):  # the first run also checks the kernels
        model = BY_NAME["Qwen3-MoE"].model(num_experts=experts, moe_intermediate_size=4)  # all fit in one group
        gpu.launches.clear()
        gpu.waits.clear()
        assert evaluate(model, tokenizer, device="cuda", max_memory="400MiB", **QUICK | FEW).stats.streamed
        waits = {place: count for place, count in gpu.waits.items() if "experts:" in place}
        counts.append((gpu.launches["_grouped_matmul_kernel"], waits))
    assert counts[1] == counts[2]
    # The others are in the self-check, which runs the model's own module of experts.
    lines, first = inspect.getsourcelines(StreamedExperts._add_groups)
    in_groups = sum(n for place, n in waits.items() if 0 <= int(place.split(":")[1]) - first < len(lines))
    assert in_groups == model.config.num_hidden_layers
