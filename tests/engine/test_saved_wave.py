"""A streamed run that is killed in the middle of a wave goes on from there."""

import warnings
from functools import partial

import pytest
import torch
import transformers

from mmlu_fast import evaluate
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.memory import plan_cpu, plan_gpu, saved_wave
from mmlu_fast.engine.memory.saved_wave import WaveFile
from tests.engine.test_streaming import BY_NAME
from tests.gpu.test_old_cards import OVERFLOW, T4, overflowing  # noqa: F401
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs, saved

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*(please report|done again)")
QUESTIONS = {"subjects": None, "shots": 0, "limit": None}


@pytest.fixture
def killed(monkeypatch, tmp_path, tokenizer, never_resident):
    """Runs a model until a save for which `when` holds, and returns the arguments that take it up again."""
    monkeypatch.setattr(saved_wave, "SECONDS_BETWEEN", 0)
    for planner in (plan_cpu.CpuPlanner, plan_gpu.GpuPlanner):
        monkeypatch.setattr(planner, "FLOP_A_MINUTE", 1)  # so that there are several checkpoint segments

    def run(model, when, device="cpu", **changes):
        own = WaveFile.write_if_due
        settings = (
            QUICK | QUESTIONS | {"model": saved(model, tokenizer, tmp_path / "model"), "output": tmp_path / "run"}
        )
        settings |= {
            "tokenizer": tokenizer,
            "device": device,
            "max_memory": "400MiB",
            "pack_tokens": 128,
            "max_length": 2048,
            **changes,
        }

        def write(self, wave):
            own(self, wave)
            if when(wave()):
                raise KeyboardInterrupt

        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(WaveFile, "write_if_due", write)
            evaluate(**settings)
        return settings

    return run


def midway(wave, step=1):
    return wave.step == step and wave.segments == 2


@pytest.mark.parametrize(
    "name",
    ["Llama, SmolLM2", "GPT-2", "Qwen3.5-MoE", "GLM-5", "Inkling", "Mamba2", "BLOOM", "Phi-3, longrope, long prompts"],
)
def test_in_the_middle_of_a_layer(name, killed, tokenizer):
    model = BY_NAME[name].model()
    settings = killed(model, partial(midway, step=2 if BY_NAME[name].path in ("fused", "tree") else 1))
    result = evaluate(**settings)
    assert [path.name for path in settings["output"].iterdir()] == ["result.json"]
    assert 0 < result.stats.computed_tokens < 0.66 * evaluate(**settings | {"output": None}).stats.computed_tokens
    assert_scores(result, own_logprobs(model, tokenizer, **QUESTIONS))


def test_on_a_path_that_the_run_stepped_down_to(llama, killed, tokenizer, monkeypatch):
    warnings.simplefilter("ignore")  # those of the failed check; pytest puts the filters back
    monkeypatch.setattr(Sublayer, "add", lambda self, residual, _: residual)
    settings = killed(llama, lambda wave: wave.step == 1 and wave.segments == 2)
    result = evaluate(**settings)
    assert result.stats.path == "tree"
    assert 0 < result.stats.computed_tokens < 0.66 * evaluate(**settings | {"output": None}).stats.computed_tokens
    assert_scores(result, own_logprobs(llama, tokenizer, **QUESTIONS))


@pytest.mark.parametrize("path", ["tree", "cached"])
def test_keys_that_no_later_layer_reads_are_not_in_it(path, killed, tokenizer):
    model, questions = BY_NAME["Gemma 4, dense"].model(), QUESTIONS | {"limit": 1}
    result = evaluate(**killed(model, lambda wave: wave.step == 1, path=path, limit=1))
    assert result.stats.path == path
    assert_scores(result, own_logprobs(model, tokenizer, **questions))


@pytest.mark.parametrize("layer", [1, 2, 3, 4])
def test_after_each_layer_of_an_encoder_decoder(layer, killed, tokenizer):
    model = BY_NAME["Flan-T5"].model()
    result = evaluate(**killed(model, lambda wave: wave.step == layer, limit=1))
    assert_scores(result, own_logprobs(model, tokenizer, **QUESTIONS | {"limit": 1}))


@pytest.mark.parametrize("step", [1, 3, 4], ids=["the first mixer", "the last mixer", "the last step"])
def test_after_a_sublayer(killed, llama, tokenizer, step):
    result = evaluate(**killed(llama, lambda wave: wave.step == step))
    assert_scores(result, own_logprobs(llama, tokenizer, **QUESTIONS))


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Qwen3.5"])
def test_on_a_gpu(name, killed, tokenizer, gpu):
    model = BY_NAME[name].model()
    assert_scores(evaluate(**killed(model, midway, "cuda")), own_logprobs(model, tokenizer, **QUESTIONS), 5e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"path": "cached"}, "another path"), ({"pack_tokens": 64}, "needs more memory"), (None, "is damaged")],
)
def test_one_that_does_not_fit_is_done_again(killed, llama, tokenizer, change, message):
    settings = killed(llama, midway)
    if change is None:
        (path := settings["output"] / "wave-0.pt").write_bytes(path.read_bytes()[:1000])
    with pytest.warns(UserWarning, match=message):
        assert_scores(evaluate(**settings | (change or {})), own_logprobs(llama, tokenizer, **QUESTIONS))


def test_float32_states_are_not_given_to_float16_weights(killed, overflowing, tokenizer, simulate):  # noqa: F811
    def is_after_the_overflow(wave):
        return wave.microbatches[0]["tensors"]["pack.hidden_states"].dtype == torch.float32

    simulate(capability=T4)
    with pytest.warns(UserWarning, match=OVERFLOW):
        settings = killed(overflowing, is_after_the_overflow, "cuda", limit=1, dtype="auto")
    with pytest.warns(UserWarning, match=f"{OVERFLOW}|done again"):
        result = evaluate(**settings)
    assert result.model.dtype == "float16 then float32"
    in_float32 = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32)
    assert_scores(result, own_logprobs(in_float32, tokenizer, **QUESTIONS | {"limit": 1}), 5e-4)


def test_a_flipped_byte_is_noticed(killed, llama, tokenizer):
    settings = killed(llama, midway)
    content = bytearray((path := settings["output"] / "wave-0.pt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 200] = bytes(200)
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="is damaged"):
        assert_scores(evaluate(**settings), own_logprobs(llama, tokenizer, **QUESTIONS))


def test_another_models_states_are_not_taken(killed, llama, tokenizer):
    settings, other = killed(llama, midway), make_model("llama", seed=1)
    saved(other, tokenizer, settings["model"])
    assert_scores(evaluate(**settings), own_logprobs(other, tokenizer, **QUESTIONS))


def test_a_full_disk_costs_only_the_saving(killed, llama, llama_folder, tokenizer, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saved_wave.torch, "save", no_room)
    with pytest.warns(UserWarning, match="cannot save the wave's states .*No space left"):
        result = evaluate(llama_folder, device="cpu", max_memory="64MiB", output=tmp_path, **QUICK)
    assert_scores(result, own_logprobs(llama, tokenizer))
