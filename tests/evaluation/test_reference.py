"""`reference=`: each question's KL over the whole vocabulary, against plain PyTorch on whole logits."""

import copy
import gc
import json
import weakref

import numpy as np
import pytest
import torch

from mmlu_fast import compare, evaluate, load_result
from mmlu_fast.cli import main
from mmlu_fast.data import load_questions
from mmlu_fast.engine import divergence, engine
from mmlu_fast.engine.paths.fallback import PATHS
from mmlu_fast.errors import ModelError, ResultError, UsageError
from mmlu_fast.prompts.protocols import PROTOCOLS
from mmlu_fast.results.journal import Journal
from tests.engine.families import FAMILIES
from tests.engine.test_streaming import streamed
from tests.gguf_files import write_gguf
from tests.tiny import QUICK, make_model, make_tokenizer, saved

FLAGS = ["--data=sample", "--subjects=anatomy,astronomy", "--limit=4", "--no-progress"]


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(divergence, "_STATE_BYTES", {"cpu": 2**15, "cuda": 2**15})


def nudged(model, by=0.05):
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for parameter in other.parameters():
        parameter.data *= 1 + by * torch.randn(parameter.shape, generator=generator)
    return other


@torch.no_grad()
def plain_tables(model, tokenizer, protocol="lm-eval", shots=2):
    """[questions, vocabulary]: the log-probabilities of the token after each prompt."""
    data, own, rows = load_questions("sample", subjects=QUICK["subjects"], limit=4), PROTOCOLS[protocol], []
    for question in data.questions:
        prompt = own.prompt(question, [own.turn(shot) for shot in data.examples[question.subject][:shots]])
        inputs = {"input_ids": torch.tensor([tokenizer.encode(prompt)], device=model.device)}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]])
        rows.append(model(**inputs).logits[0, -1].double().cpu().log_softmax(0))
    return torch.stack(rows)


def assert_kl(result, base, variant, tokenizer, **how):
    p, q = (plain_tables(model, tokenizer, **how) for model in (base, variant))
    expected = (p.exp() * (p - q)).sum(1).numpy()
    assert [question.kl for question in result.questions] == pytest.approx(expected, rel=2e-3)
    assert [question.top_agrees for question in result.questions] == (p.argmax(1) == q.argmax(1)).tolist()
    summary = (
        expected.mean(),
        np.median(expected),
        np.quantile(expected, 0.99),
        (p.argmax(1) == q.argmax(1)).double().mean(),
    )
    assert list(vars(result.divergence).values()) == pytest.approx(list(map(float, summary)), rel=2e-3)


@pytest.fixture
def loads(monkeypatch):
    """The names of the models that are loaded whole. It fails if an earlier one is still in memory."""
    names, alive, own = [], [], engine.load_whole

    def load(checkpoint, *args, **kwargs):
        assert not any(weight() is not None for weight in alive)
        model = own(checkpoint, *args, **kwargs)
        names.append(checkpoint.name.rpartition("/")[2])
        alive.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(engine, "load_whole", load)
    yield names
    gc.collect()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("protocol", ["lm-eval", "continuation"])
def test_every_path(llama, tokenizer, path, protocol):
    variant, settings = nudged(llama), QUICK | {"path": path, "protocol": protocol, "pack_tokens": 150}
    result, alone = evaluate(variant, tokenizer, reference=llama, **settings), evaluate(variant, tokenizer, **settings)
    assert_kl(result, llama, variant, tokenizer, protocol=protocol)
    assert [q.probs for q in result.questions] == [q.probs for q in alone.questions]
    assert alone.divergence is alone.reference is alone.questions[0].kl is None


@pytest.mark.parametrize("settings", [{"logprobs": False}, {"permute": True}])
def test_a_slight_change_and_none(llama, tokenizer, settings):
    variant = nudged(llama, 0.001)
    result = evaluate(variant, tokenizer, reference=llama, **QUICK | settings)
    p, q = (plain_tables(model, tokenizer) for model in (llama, variant))
    assert 1e-5 < result.divergence.mean < 1e-3
    assert result.divergence.mean == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=0.01)
    assert vars(evaluate(llama, tokenizer, reference=llama, **QUICK | settings).divergence) == pytest.approx(
        {"mean": 0, "median": 0, "p99": 0, "top_agreement": 1}, abs=1e-6
    )


@pytest.mark.parametrize("name", ["Gemma 2", "GPT-2", "Flan-T5"])
def test_other_widths_and_transforms(llama, tokenizer, name):
    base = next(family for family in FAMILIES if family.name == name).model()
    variant = nudged(base) if name == "Flan-T5" else make_model("llama", hidden_size=48)
    assert_kl(evaluate(variant, tokenizer, reference=base, **QUICK), base, variant, tokenizer)


@pytest.mark.filterwarnings("ignore:.*the model has")
@pytest.mark.parametrize("hooked", [["base"], ["variant"], ["base", "variant"]], ids="+".join)
def test_a_head_that_is_not_fused(llama, tokenizer, hooked):
    models = {"base": llama, "variant": nudged(llama)}
    for name in hooked:
        models[name].lm_head.register_forward_hook(lambda _, args, logits: logits.tanh() * 4)
    assert_kl(evaluate(models["variant"], tokenizer, reference=llama, **QUICK), *models.values(), tokenizer)


@pytest.mark.filterwarnings("ignore:.*the model has")
def test_too_many_whole_logits_are_refused(llama, tokenizer, monkeypatch):
    monkeypatch.setattr("mmlu_fast.scorers.local._MOST_LOGIT_BYTES", 10000)
    variant = nudged(llama)
    llama.lm_head.register_forward_hook(lambda _, args, logits: logits)
    with pytest.raises(ModelError, match=r"the reference: .*kept whole"):
        evaluate(variant, tokenizer, reference=llama, **QUICK)


def test_int8_in_memory_is_named_and_sized(llama, tokenizer):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(variant := copy.deepcopy(llama), torchao.Int8WeightOnlyConfig())
    base, result = evaluate(llama, tokenizer, **QUICK), evaluate(variant, tokenizer, reference=llama, **QUICK)
    assert_kl(result, llama, variant, tokenizer)
    assert base.model.weight_bytes == 4 * llama.num_parameters()
    linear = sum(m.weight.numel() for m in llama.modules() if isinstance(m, torch.nn.Linear))
    assert 2.7 * linear < base.model.weight_bytes - result.model.weight_bytes < 3 * linear
    table = compare(base, [result])
    assert "torchao" in table.labels[0] and "#" not in str(table) and table[0].reference_is_a


def test_the_two_are_never_loaded_together(llama, tokenizer, tmp_path, loads):
    base, variant = (saved(m, tokenizer, tmp_path / name) for name, m in (("base", llama), ("variant", nudged(llama))))
    result = evaluate(variant, reference=base, name="mine", output=tmp_path / "run", **QUICK)
    assert_kl(result, llama, nudged(llama), tokenizer)
    assert loads == ["base", "variant"] and [path.name for path in (tmp_path / "run").iterdir()] == ["result.json"]
    assert (result.model.name, result.model.given_as, result.reference.name) == ("mine", str(variant), str(base))
    assert load_result(tmp_path / "run") == result

    again = evaluate(variant, reference=base, name="yours", output=tmp_path / "run", **QUICK)
    assert (len(loads), again.divergence, load_result(tmp_path / "run").model.name) == (2, result.divergence, "yours")
    for other in (None, variant):
        with pytest.raises(ResultError, match="differs in reference"):
            evaluate(variant, reference=other, output=tmp_path / "run", **QUICK)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_both_streamed(llama, tokenizer, tmp_path, never_resident, request, device):
    base, variant = (
        write_gguf(llama, tokenizer, tmp_path / "base.gguf"),
        saved(nudged(llama), tokenizer, tmp_path / "v"),
    )
    request.getfixturevalue("gpu") if device == "cuda" else None
    result = evaluate(variant, reference=base, device=device, dtype="float32", max_memory="300MiB", **QUICK)
    assert result.stats.streamed
    assert_kl(result, llama, nudged(llama), tokenizer)


def test_resident_on_a_gpu(llama, llama_folder, tokenizer, gpu):
    result = evaluate(nudged(llama).to(gpu), tokenizer, reference=llama_folder, **QUICK)
    assert_kl(result, llama, nudged(llama), tokenizer)


def test_the_reference_is_not_narrowed(llama_folder):
    result = evaluate(llama_folder, reference=llama_folder, dtype="bfloat16", device="cpu", **QUICK)
    assert (result.reference.dtype, result.reference.weight_bytes) == ("float32", 2 * result.model.weight_bytes)
    assert 1e-5 < result.divergence.mean < 0.1


@pytest.mark.parametrize("stopped_in", [".reference", "run"])
def test_an_interrupted_run_keeps_both_models_work(llama, tokenizer, tmp_path, monkeypatch, stopped_in):
    variant, own, written = nudged(llama), Journal.append, []
    settings = QUICK | {"reference": llama, "output": tmp_path / "run", "pack_tokens": 100}

    def append(journal, entries):
        own(journal, entries)
        written.extend((journal.folder, entry[0]) for entry in entries)
        if stopped_in in (journal.folder.name, journal.folder.parent.name) and len(written) == len(entries) + 8 * (
            stopped_in == "run"
        ):
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "append", append)
    monkeypatch.setattr(divergence, "_MOST_SECONDS", 0)
    monkeypatch.setattr("mmlu_fast.engine.loop._GATHER_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        evaluate(variant, tokenizer, **settings)
    assert len(written) % 8
    assert_kl(evaluate(variant, tokenizer, **settings), llama, variant, tokenizer)
    assert len(written) == len(set(written)) == 16


def test_a_sweep_computes_the_reference_once(llama, tokenizer, tmp_path, loads, capsys):
    models = {"base": llama, "near": nudged(llama, 0.01), "far": nudged(llama, 0.2)}
    base, *others = (str(saved(model, tokenizer, tmp_path / name)) for name, model in models.items())
    words = ["sweep", *others, f"--reference={base}", "--shots=0,2", "--name=near", "--name=far", "--json", *FLAGS]
    assert main([*words, f"--output={tmp_path}/runs"]) == 0
    assert loads == ["base", "near", "far"] and len(json.loads(capsys.readouterr().out)) == 4
    for result in map(load_result, (tmp_path / "runs").iterdir()):
        assert_kl(result, llama, models[result.model.name], tokenizer, shots=result.settings.shots)


@pytest.mark.parametrize("sizes", [(704, 768), (768, 700)])
def test_heads_padded_to_different_sizes_are_compared_on_the_tokenizers_tokens(llama, tokenizer, tmp_path, sizes):
    models = llama, nudged(llama)
    folders = []
    for model, size in zip(map(copy.deepcopy, models), sizes, strict=True):
        model.resize_token_embeddings(size, mean_resizing=False)
        folders.append(saved(model, tokenizer, tmp_path / str(size)))
    assert_kl(evaluate(folders[1], reference=folders[0], **QUICK), *models, tokenizer)
    assert_kl(streamed(folders[1], reference=folders[0]), *models, tokenizer)


def test_other_vocabularies_are_refused_before_any_work(llama, llama_folder, tokenizer, tmp_path, loads):
    larger = saved(make_model("llama", vocab_size=710), make_tokenizer(size=710), tmp_path / "larger")
    with pytest.raises(ModelError, match="vocabularies have 700 and 710 tokens"):
        evaluate(llama_folder, reference=larger, **QUICK)
    with pytest.raises(ModelError, match=r"differ in \d+ tokens; 4 is '!' and "):
        evaluate(llama_folder, reference=saved(llama, make_tokenizer("pieces"), tmp_path), **QUICK)
    with pytest.raises(ModelError, match=r"the reference: .*absent"):
        evaluate(llama_folder, reference=tmp_path / "absent", **QUICK)
    t5 = next(family for family in FAMILIES if family.name == "Flan-T5").model()
    with pytest.raises(ModelError, match="encoder-decoder"):
        evaluate(llama_folder, reference=t5, **QUICK)
    with pytest.raises(UsageError, match="unifiedqa gives none"):
        evaluate(t5, tokenizer, reference=t5, **QUICK | {"protocol": "unifiedqa", "shots": 0})
    with pytest.raises(UsageError, match="name must be"):
        evaluate(llama_folder, name=" ", **QUICK)
    assert not loads
