"""GGUF files, against the model that they were written from and against the gguf package and llama.cpp."""

import ctypes

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from mmlu_fast import evaluate, score
from mmlu_fast.cli import main
from mmlu_fast.data import load_questions
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.storage.ggml import ggml_weight
from mmlu_fast.engine.storage.stored import LocalFile, Stamp
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.dequantise.ggml import BLOCK_TYPES
from tests.engine.families import EXPERTS, LOCAL_EXPERTS, rope
from tests.engine.test_streaming import CPU
from tests.tiny import assert_scores, make_model, own_logprobs

gguf = pytest.importorskip("gguf")

from tests.gguf_files import write_gguf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*please report", "ignore:these weights are")
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)
GEMMA = {"sliding_window": 40, "query_pre_attn_scalar": 32, "attn_implementation": "eager"}
TWO_ROPES = {
    "full_attention": rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": rope("default")["rope_parameters"],
}
MODELS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "max_position_embeddings": 2**16, **LLAMA3},
    "mixtral": LOCAL_EXPERTS,
    "qwen2": {},
    "qwen3": rope("yarn", factor=4.0, original_max_position_embeddings=512),
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_parameters": TWO_ROPES},
}


def model_of(kind):
    return make_model(kind, hidden_size=128, intermediate_size=64, head_dim=32, **MODELS[kind])


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_with_its_own_tokenizer(kind, tokenizer, tmp_path, request):
    model = model_of(kind)
    path, expected = write_gguf(model, tokenizer, tmp_path / "model.gguf"), own_logprobs(model, tokenizer)
    assert_scores(evaluate(path, **CPU), expected, 5e-4)
    request.getfixturevalue("never_resident")
    result = evaluate(path, max_memory="64MiB", **CPU)
    assert (result.stats.path, result.stats.streamed, result.model.quantisation) == ("fused", True, "gguf F32")
    assert_scores(result, expected, 5e-4)


def test_a_gemma_3_that_states_no_window_has_full_attention_in_every_layer(tokenizer, tmp_path):
    settings = MODELS["gemma3_text"] | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    model = make_model("gemma3_text", hidden_size=128, intermediate_size=64, head_dim=32, **settings)
    expected = own_logprobs(model, tokenizer)
    model.config.sliding_window = None
    assert_scores(evaluate(write_gguf(model, tokenizer, tmp_path / "model.gguf"), **CPU), expected, 5e-4)


def test_a_rope_factor_with_no_type_is_linear(tokenizer, tmp_path):
    path = write_gguf(make_model("llama"), tokenizer, tmp_path / "model.gguf", **{"llama.rope.scaling.factor": 4.0})
    expected = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    assert ModelHandle(path).config.rope_parameters == expected


@pytest.mark.parametrize("kind", MODELS)
def test_llama_cpp_sees_the_same_model(kind, tokenizer, tmp_path):
    """Its cache is in float16."""
    lc, text = pytest.importorskip("llama_cpp"), "Which bone of the leg is the longest in the body? " * 6 + "Answer:"
    path = write_gguf(model_of(kind), tokenizer, tmp_path / "model.gguf")
    peer, (letter,) = (
        lc.Llama(str(path), logits_all=True, verbose=False),
        tokenizer.encode(" A", add_special_tokens=False),
    )
    peer.eval(tokenizer.encode(text))
    expected = torch.from_numpy(peer.scores[peer.n_tokens - 1]).log_softmax(0)[letter]
    assert score(path, None, [(text, " A")])[0].logprob == pytest.approx(float(expected), abs=0.03)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_quantised_file_split_in_several(kind, tokenizer, tmp_path, request):
    model = model_of(kind)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "gate.weight" not in name:
            narrow = gguf.GGMLQuantizationType.Q8_0
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), narrow), narrow))
    write_gguf(model, tokenizer, tmp_path / "model.gguf", "Q8_0", most_tensors=8)
    first, second, *_ = sorted(tmp_path.iterdir())
    assert main(["run", str(first), "--data=sample", "--limit=1", "--device=cpu", f"--output={tmp_path / 'run'}"]) == 0
    request.getfixturevalue("never_resident")
    result = evaluate(second, max_memory="64MiB", **CPU)
    assert result.model.quantisation == "gguf Q8_0" and "also quantises activations" in " ".join(result.warnings)
    assert_scores(result, own_logprobs(model, tokenizer), 5e-4)
    second.write_bytes(second.read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"{second.name} is truncated"):
        evaluate(first, **CPU)
    second.unlink()
    with pytest.raises(ModelError, match=f"no GGUF file at .*{second.name}"):
        evaluate(first, **CPU)


@pytest.mark.parametrize("name", [*BLOCK_TYPES, "IQ3_S"])
def test_block_types_are_dequantised_as_the_package_does(name, tmp_path, gpu):
    kind, path = gguf.GGMLQuantizationType[name], tmp_path / "blocks"
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(9, 512 // values * size), dtype=np.uint8)
    if name == "MXFP4":  # llama.cpp takes a scale of 255 for a number, where the format's standard has NaN
        blocks[:, ::size] %= 250
    path.write_bytes(blocks.tobytes())
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks, kind))
        found = Reader(gpu, 2**16, 2**16).read(
            ggml_weight("w", kind, (9, 512), LocalFile(path, Stamp.of(path.stat())), 0), torch.float32
        )
    torch.testing.assert_close(found.cpu(), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "new-rule"}, r"(?s)a rule that mmlu_fast does not know, 'new-rule'.*Pass one as tokenizer"),
        ({"llama.attention.scale": 0.5}, r"sets llama\.attention\.scale"),
        ({"llama.rope.dimension_count": 16}, r"sets llama\.rope\.dimension_count"),
    ],
)
def test_what_we_cannot_follow_is_refused(tokenizer, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        evaluate(write_gguf(model_of("llama"), tokenizer, tmp_path / "model.gguf", **options), **CPU)


def test_other_files_are_refused(tmp_path):
    (path := tmp_path / "model.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match=r"model\.gguf is truncated or damaged"):
        evaluate(path, **CPU)
    writer = gguf.GGUFWriter(path, "rwkv7")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ModelError, match="holds a rwkv7 model"):
        evaluate(path, **CPU)


@pytest.mark.slow
def test_the_real_model_as_llama_cpp_quantises_it(pretrained, tmp_path):
    name = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    path = write_gguf(model, tokenizer, tmp_path / "model.gguf", "BF16", rule="smollm")
    own, settings = ModelHandle(path).tokenizer, CPU | {"limit": 2}
    texts = [f"<|im_start|>{q.text}  1,024 é\n\n{q.choices}" for q in load_questions("sample").questions]
    published = Tokenizer.from_pretrained(name)
    assert own(texts).input_ids == [published.encode(text).ids for text in texts]
    assert_scores(evaluate(path, **settings), torch.tensor([q.logprobs for q in evaluate(name, **settings).questions]))

    lc, narrow = pytest.importorskip("llama_cpp"), tmp_path / "narrow.gguf"
    how = lc.llama_model_quantize_default_params()
    how.ftype = lc.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert lc.llama_model_quantize(bytes(path), bytes(narrow), ctypes.byref(how)) == 0
    checkpoint, reader = ModelHandle(narrow).checkpoint, Reader(torch.device("cpu"), 2**20, 2**24)
    assert checkpoint.format.name == "gguf Q4_K_M"
    for t in gguf.GGUFReader(narrow).tensors:
        if t.name.endswith("ffn_down.weight"):
            found = reader.read(
                checkpoint.weights[f"model.layers.{t.name.split('.')[1]}.mlp.down_proj.weight"], torch.float32
            )
            torch.testing.assert_close(found, torch.from_numpy(gguf.dequantize(t.data, t.tensor_type)))
