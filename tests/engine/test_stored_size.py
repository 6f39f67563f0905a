"""A quantised model that fits only in its stored size is resident: it is audited, and it generates."""

import re
import weakref
from contextlib import nullcontext

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.engine import Engine, EngineOptions, ModelHandle
from mmlu_fast.engine.memory.plan_gpu import GpuPlanner
from mmlu_fast.engine.memory.quantised_blocks import QuantisedBlocks
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.engine.plan import _quantised_size
from mmlu_fast.engine.runtime.sizes import parse_size
from mmlu_fast.errors import BudgetError
from mmlu_fast.evaluation.score import score_pairs
from tests.engine.families import EXPERTS
from tests.engine.test_formats import SIZES, assert_same_when_it_stays_quantised, integers, repack
from tests.engine.test_generation import COT, own_texts, texts_of
from tests.engine.test_streaming import CPU
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs

pytestmark = pytest.mark.filterwarnings(
    "error:self-check",
    "error:.*please report",
    "error:.*not audited",
    "ignore:.*count as wrong",
    "ignore:these weights",
)


@pytest.fixture(scope="module")
def mixture(tokenizer, tmp_path_factory):
    """Its folder, the dequantised model and that model's scores. One layer is dense."""
    folder = tmp_path_factory.mktemp("awq")
    model = make_model("qwen3_moe", **SIZES, **EXPERTS | {"moe_intermediate_size": 64}, mlp_only_layers=[0])
    model = integers("awq")(model, tokenizer, folder)
    return folder / "packed", model, own_logprobs(model, tokenizer)


@pytest.fixture
def audits(monkeypatch):
    """For each sequence that was compared with the model's forward, whether it passed."""
    verdicts, compare = [], Audit._compare
    monkeypatch.setattr(Audit, "_compare", lambda *args: verdicts.append(compare(*args)) or verdicts[-1])
    return verdicts


@pytest.mark.parametrize(
    "path", ["fused", *(pytest.param(path, marks=pytest.mark.slow) for path in ("tree", "cached"))]
)
def test_it_is_audited_and_read_once(mixture, path, only_in_stored_size, audits, reads):
    folder, _, expected = mixture
    result = evaluate(folder, path=path, pack_tokens=128, **CPU)
    assert (result.stats.path, result.stats.streamed) == (path, False)
    assert audits and all(audits) and set(reads.values()) == {1}
    assert_scores(result, expected, 5e-4)


@pytest.mark.slow
def test_so_it_is_on_a_gpu(mixture, gpu, only_in_stored_size, audits):
    folder, _, expected = mixture
    result = evaluate(folder, max_memory="400MiB", **QUICK | {"subjects": ["anatomy"], "limit": 1})
    assert (result.stats.path, result.stats.streamed) == ("fused", False) and result.stats.device != "cpu"
    assert audits and all(audits)
    assert_scores(result, expected[:1], 5e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_it_generates(mixture, tokenizer, device, only_in_stored_size, request):
    folder, model, _ = mixture
    expected = own_texts(model, tokenizer, new=2)
    if device == "cuda":
        request.getfixturevalue("gpu")
    assert texts_of(evaluate(folder, device=device, **COT | {"max_new_tokens": 2})) == expected


@pytest.mark.slow
def test_a_wave_dequantises_a_stack_of_experts_in_one_launch_for_each_role(mixture, simulate, only_in_stored_size):
    gpu, launches = simulate(), []
    engine = Engine(ModelHandle(mixture[0]), EngineOptions(pack_tokens=64))
    pairs = [(f"{number} is the heart of a pump" * 4, " a pump") for number in range(16)]
    first = score_pairs(engine, pairs, 100, False)
    blocks, in_turn = engine._quantised_blocks, []
    gpu.on_launch = lambda name, *_: launches.append(name)
    with blocks.dequantised(["model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"]):
        assert sum("dequantise" in name for name in launches) == 3
    stack_of = blocks._stack_of
    blocks._stack_of = lambda name: in_turn.append(name) or stack_of(name)
    assert score_pairs(engine, pairs, 100, False) == first
    assert len(in_turn) == 2 * 2  # both stacks, for the check of remembered findings and for all the packs


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_gguf_file_stays_quantised_too(kind, tokenizer, tmp_path):
    pytest.importorskip("gguf")
    from tests.engine.test_gguf import model_of
    from tests.gguf_files import write_gguf

    path = write_gguf(model_of(kind), tokenizer, tmp_path / "model.gguf", "Q8_0")
    assert_same_when_it_stays_quantised(path)
    assert _quantised_size(Engine(ModelHandle(path), EngineOptions(device="cpu")), from_config=True)


def test_the_weights_go_with_the_engine(mixture):
    engine = Engine(ModelHandle(mixture[0]), EngineOptions(device="cpu"))
    blocks = weakref.ref(QuantisedBlocks(*engine.source.skeleton(), dequantise_bytes=2**20))
    assert blocks() is None


def test_an_adapter_lies_beside_the_quantised_weights(mixture, tokenizer, tmp_path, only_in_stored_size):
    peft = pytest.importorskip("peft")
    folder, model, _ = mixture
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(type(model).from_pretrained(folder.with_name("wide")), config)
    adapted.peft_config["default"].base_model_name_or_path = str(folder)
    adapted.save_pretrained(tmp_path)
    result = evaluate(tmp_path, **CPU)
    assert (result.stats.path, result.stats.streamed) == ("fused", False)
    assert_scores(result, own_logprobs(adapted.eval(), tokenizer), 5e-4)


@pytest.mark.slow
def test_the_budget_that_a_refusal_names_holds_and_is_below_the_models_size(tokenizer, tmp_path, simulate, monkeypatch):
    monkeypatch.setattr(GpuPlanner, "overhead", lambda _: 0)  # which, like the allocator's segments, dwarfs a toy
    monkeypatch.setattr("mmlu_fast.engine.run.allocator_capped", nullcontext)

    def pack(weight):
        codes = (weight * 8).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": torch.tensor(1 / 8)}, codes.float() / 8

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 10}
    model = repack(make_model("llama", **sizes), tokenizer, tmp_path, pack, {"quant_method": "fp8"})
    settings = COT | {"limit": 1, "shots": 0, "max_new_tokens": 2, "dtype": "float32"}
    simulate()
    with pytest.raises(BudgetError, match="generates text") as refusal:
        evaluate(tmp_path / "packed", max_memory=1, **settings)
    budget = parse_size(re.search(r"It needs (\S+)", str(refusal.value))[1], "")
    stats = evaluate(tmp_path / "packed", max_memory=budget, **settings).stats
    assert stats.peak_memory <= budget < sum(p.nbytes for p in model.parameters())
