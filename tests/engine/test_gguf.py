"""GGUF as a format: its header, keys, block types and splits, and what is refused."""

import shutil
import struct
import subprocess

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from mmlu_fast import evaluate
from mmlu_fast.cli import main
from mmlu_fast.data import load_questions
from mmlu_fast.engine import ModelHandle
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.storage.ggml import ggml_weight
from mmlu_fast.engine.storage.stored import LocalFile, Stamp
from mmlu_fast.errors import ModelError
from mmlu_fast.kernels.dequantise.ggml import BLOCK_TYPES
from tests.engine.gguf_models import model_of
from tests.engine.test_streaming import CPU
from tests.tiny import assert_scores, own_logprobs

gguf = pytest.importorskip("gguf")

from tests.gguf_files import write_gguf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*please report", "ignore:these weights are")
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
AS_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
USUAL_SCALE = 1.1386294  # 1 + ln(4) / 10


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"type": "none", "factor": 4.0}, {"rope_type": "default"}),
        (YARN | {"finetuned": True, "yarn_ext_factor": 1.0}, AS_YARN),
        (
            YARN | {"yarn_beta_fast": 16.0, "yarn_beta_slow": 2.0, "yarn_truncate": False},
            AS_YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        ),
        (YARN | {"attn_factor": 0.5}, AS_YARN | {"attention_factor": USUAL_SCALE / 2}),
        (YARN | {"yarn_attn_factor": 1 / USUAL_SCALE}, AS_YARN),
    ],
)
def test_ropes_keys(llama, tokenizer, tmp_path, stated, expected):
    metadata = {f"llama.rope.scaling.{key}": value for key, value in stated.items()}
    path = write_gguf(llama, tokenizer, tmp_path / "model.gguf", **metadata)
    assert ModelHandle(path).config.rope_parameters == pytest.approx(expected | {"rope_theta": 1e4})


def test_gpt_oss_does_not_round_yarns_ramp_unless_the_file_says_so(tokenizer, tmp_path):
    unstated = {"gpt-oss.rope.scaling.yarn_truncate": None}
    path = write_gguf(model_of("gpt-oss"), tokenizer, tmp_path / "model.gguf", **unstated)
    assert ModelHandle(path).config.rope_parameters["truncate"] is False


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


def adding(name, *shape):
    return {"edit": lambda tensors: tensors.update({name: torch.full(shape, 3.0)})}


def without(name):
    return {"edit": lambda tensors: tensors.pop(name)}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"rule": "new-rule"}, r"(?s)a rule that mmlu_fast does not know, 'new-rule'.*Pass one as tokenizer"),
        ("llama", {"tokenizer.ggml.normalizer.lowercase": True}, r"sets tokenizer\.ggml\.normalizer\.lowercase"),
        ("llama", {"llama.attention.scale": 0.5}, r"sets llama\.attention\.scale"),
        ("llama", {"llama.rope.dimension_count": 16}, r"sets llama\.rope\.dimension_count"),
        ("llama", {"llama.attention.head_count": [4, 2]}, r"sets llama\.attention\.head_count to \[4, 2\]"),
        ("llama", {"llama.block_count": None}, r"does not set llama\.block_count"),
        ("llama", {"llama.block_count": 1}, r"has blk\.1\..*only 1 layers"),
        ("llama", {"maker.rotation_size": 64}, r"sets maker\.rotation_size"),
        ("llama", adding("rope_freqs.weight", 16), "rope_freqs are not those of Llama 3"),
        ("llama", adding("blk.0.ffn_up.scale", 1), r"has blk\.0\.ffn_up\.scale, which a llama model would not use"),
        ("qwen3", adding("rope_freqs.weight", 16), "has rope_freqs, which a qwen3 model would not use"),
        ("qwen3", {"qwen3.rope.scaling.yarn_attn_factor": 1.0}, r"sets qwen3\.rope\.scaling\.yarn_attn_factor"),
        ("qwen3", {"qwen3.rope.scaling.type": "longrope"}, r"sets qwen3\.rope\.scaling\.type"),
        ("qwen3_moe", without("blk.1.ffn_up_exps.weight"), r"blk\.1\.ffn_gate_exps\.weight, but not the tensor"),
        ("qwen3_moe", adding("blk.1.ffn_up_exps.weight", 3, 32, 128), "do not fit together"),
        ("gemma4_moe", without("rope_freqs.weight"), r"no rope_freqs\.weight"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": None}, r"sets deepseek2\.expert_weights_norm"),
        ("deepseek_v3", {"deepseek2.rope.scaling.yarn_log_multiplier": None}, "does not set .*yarn_log_multiplier"),
    ],
)
def test_what_we_cannot_follow_is_refused(tokenizer, tmp_path, name, options, message):
    with pytest.raises(ModelError, match=message):
        evaluate(write_gguf(model_of(name), tokenizer, tmp_path / "model.gguf", **options), **CPU)


def test_a_damaged_header_is_named(llama, tokenizer, tmp_path):
    path = write_gguf(llama, tokenizer, tmp_path / "model.gguf")
    whole = path.read_bytes()
    too_many_keys = whole[:16] + struct.pack("<Q", 2**60) + whole[24:]
    for content in [too_many_keys, *(whole[:end] for end in range(0, whole.index(b"output.weight") + 500, 397))]:
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"model\.gguf is truncated or damaged"):
            ModelHandle(path)
    for version, message in [(struct.pack(">I", 3), "other byte order"), (struct.pack("<I", 1), "version 1 of GGUF")]:
        path.write_bytes(whole[:4] + version + whole[8:])
        with pytest.raises(ModelError, match=message):
            ModelHandle(path)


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

    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp's llama-quantize")
    narrow = tmp_path / "narrow.gguf"
    subprocess.run(["llama-quantize", path, narrow, "Q4_K_M", "1"], capture_output=True, check=True)
    checkpoint, reader = ModelHandle(narrow).checkpoint, Reader(torch.device("cpu"), 2**20, 2**24)
    assert checkpoint.format.name == "gguf Q4_K_M"
    for t in gguf.GGUFReader(narrow).tensors:
        if t.name.endswith("ffn_down.weight"):
            found = reader.read(
                checkpoint.weights[f"model.layers.{t.name.split('.')[1]}.mlp.down_proj.weight"], torch.float32
            )
            torch.testing.assert_close(found, torch.from_numpy(gguf.dequantize(t.data, t.tensor_type)))
