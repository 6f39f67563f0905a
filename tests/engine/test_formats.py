"""Each quantised format, against its maker's own dequantisation of what that maker wrote."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mmlu_fast import evaluate, load_result
from mmlu_fast.engine import Engine, EngineOptions, ModelHandle
from mmlu_fast.engine.memory.loading import load_whole
from mmlu_fast.engine.memory.quantised_blocks import QuantisedBlocks
from mmlu_fast.engine.memory.reader import Reader
from mmlu_fast.engine.storage.quantised import DEQUANTISE_BYTES
from mmlu_fast.engine.storage.scaled import fp8_weights
from mmlu_fast.engine.storage.stored import read_header
from mmlu_fast.errors import BudgetError, ModelError
from mmlu_fast.evaluation.score import score_pairs
from mmlu_fast.kernels.dequantise.bits import fields
from tests.engine.families import EXPERTS, LOCAL_EXPERTS
from tests.engine.test_checkpoints import edit_tensors
from tests.engine.test_streaming import CPU
from tests.tiny import QUICK, assert_scores, edit_config, make_model, own_logprobs, saved

pytestmark = pytest.mark.filterwarnings("error:self-check", "error:.*please report", "ignore:these weights are")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "vocab_size": 704}


def repack(model, tokenizer, folder, pack, config):
    """Saves it with each projection packed, and returns the model that its maker would see in those files."""
    tensors = {
        key: x.clone() for key, x in load_file(saved(model, tokenizer, folder / "wide") / "model.safetensors").items()
    }
    packed = dict(tensors)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        parts, tensors[key] = pack(packed.pop(key))
        packed |= {key.removesuffix("weight") + name: part.contiguous() for name, part in parts.items()}
    for name, own in (("wide", {key: x.float().contiguous() for key, x in tensors.items()}), ("packed", packed)):
        save_file(own, saved(model, tokenizer, folder / name) / "model.safetensors")
    edit_config(folder / "packed", quantization_config=config)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "wide")


def compressed(scheme, layout, **changes):
    def write(model, tokenizer, folder):
        ct = pytest.importorskip("compressed_tensors")
        from compressed_tensors.quantization import utils

        own = ct.quantization.preset_name_to_scheme(scheme, ["Linear"])
        own.weights, compressor = (
            own.weights.model_copy(update=changes),
            ct.BaseCompressor.get_value_from_registry(layout),
        )

        def pack(weight):
            args, state = own.weights, {"weight": weight}
            whole = weight.shape if args.strategy == "tensor" else (1, args.group_size or weight.shape[1])
            height, width = args.block_structure or whole
            blocks = weight.unflatten(0, (-1, height)).unflatten(2, (-1, width))
            if scheme.startswith("NV"):
                state["weight_global_scale"] = utils.generate_gparam(*weight.aminmax())
            scale, zero = utils.calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale")
            )
            state |= {"weight_scale": scale} | ({} if args.symmetric else {"weight_zero_point": zero})
            parts = compressor.compress(state, own)
            return parts, compressor.decompress(parts, own)["weight"]

        groups = {"group_0": json.loads(own.model_dump_json())}
        return repack(
            model,
            tokenizer,
            folder,
            pack,
            {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups},
        )

    return write


def bitsandbytes(kind, nested):
    def write(model, tokenizer, folder):
        bnb = pytest.importorskip("bitsandbytes.functional")

        def pack(weight):
            codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type=kind, compress_statistics=nested)
            parts = {"weight": codes} | {f"weight.{name}": x.clone() for name, x in state.as_dict(packed=True).items()}
            return parts, bnb.dequantize_4bit(codes, state)

        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
        )
        return repack(model, tokenizer, folder, pack, config.to_dict())

    return write


def words_of(values, bits):
    """[rows, values] as a stream of bits along each row."""
    numbers = [sum(value << bits * i for i, value in enumerate(row)) for row in values.tolist()]
    raw = b"".join(number.to_bytes(values.shape[1] * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(raw), dtype=torch.int32).view(len(values), -1)


def integers(method, bits=4, layout="gptq", shuffled=False):
    """Written from the formats' descriptions, for where gptqmodel is not installed."""

    def pack(weight):
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)).int() // 32
        scales = (torch.rand(inputs // 32, outputs) / 2**bits + 0.01).half()
        zeros = torch.randint(2**bits // 2 - 1, 2**bits // 2 + 1, scales.shape)
        zeros[0, 2] = 0
        codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1).long()
        if method == "awq":
            order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            parts = {"qweight": words_of(codes[:, order], 4), "qzeros": words_of(zeros[:, order], 4)}
        else:
            ones = words_of(torch.full_like(zeros, layout == "gptq"), bits)
            parts = {"qweight": words_of(codes.T, bits).T, "qzeros": words_of(zeros, bits) - ones, "g_idx": groups}
        return parts | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T

    config = {"quant_method": method, "bits": bits, "group_size": 32} | (
        {"checkpoint_format": layout} if method == "gptq" else {}
    )
    return lambda model, tokenizer, folder: repack(model, tokenizer, folder, pack, config)


def by_gptqmodel(method, bits=4, layout="gptq"):
    def write(model, tokenizer, folder):
        library = pytest.importorskip("gptqmodel")
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear, dequantize_gemm
        from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

        config = library.QuantizeConfig(bits=bits, group_size=32, sym=False, quant_method=method, format=layout)

        def pack(weight):
            (outputs, inputs), dense = weight.shape, torch.nn.Linear(1, 1, bias=False)
            groups = (torch.randperm(inputs) if method == "gptq" else torch.arange(inputs)).int() // 32
            scales = 2.0 ** -torch.randint(bits + 1, bits + 3, (outputs, inputs // 32))  # its float16 is then exact
            zeros = torch.randint(2**bits, scales.shape).float()
            dense.weight.data = (torch.randint(2**bits, weight.shape) - zeros[:, groups]) * scales[:, groups]
            own = (TorchLinear if method == "gptq" else AwqTorchLinear)(bits, 32, False, True, inputs, outputs)
            own.pack(dense, scales, zeros, groups)
            wide = (
                own.dequantize_weight()
                if method == "gptq"
                else dequantize_gemm(own.qweight, own.qzeros, own.scales, 4, 32)
            )
            if layout == "gptq":
                convert_gptq_v2_to_v1_format_module(own, config)
            return own.state_dict(), wide.T

        return repack(model, tokenizer, folder, pack, json.loads(json.dumps(config.to_dict())))

    return write


def fp8_by_gptqmodel(model, tokenizer, folder):
    """Its weight_scale_inv divides."""

    def pack(weight):
        scale = 448 / weight.abs().amax(1, keepdim=True)
        values = (weight * scale).to(torch.float8_e4m3fn)
        return {"weight": values, "weight_scale_inv": scale[:, 0]}, values.float() / scale

    return repack(model, tokenizer, folder, pack, {"quant_method": "fp8", "weight_scale_semantics": "inverse"})


def mxfp4(_, tokenizer, folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = make_model("gpt_oss", **SIZES, **LOCAL_EXPERTS)
    tensors = {
        key: x.clone() for key, x in load_file(saved(model, tokenizer, folder / "packed") / "model.safetensors").items()
    }
    for key in [key for key in tensors if "experts" in key and key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    save_file(tensors, folder / "packed" / "model.safetensors")
    edit_config(folder / "packed", quantization_config={"quant_method": "mxfp4"})
    return model


FORMATS = {
    "mxfp4": mxfp4,
    "gptq 4-bit": integers("gptq", shuffled=True),
    "gptq 3-bit": integers("gptq", 3, "gptq_v2"),
    "gptq 8-bit": integers("gptq", 8),
    "awq 4-bit": integers("awq"),
    **{f"gptq {bits}-bit, by gptqmodel": by_gptqmodel("gptq", bits) for bits in (2, 3, 4, 8)},
    "gptq 4-bit, version 2 by gptqmodel": by_gptqmodel("gptq", 4, "gptq_v2"),
    "awq 4-bit, by gptqmodel": by_gptqmodel("awq", 4, "gemm"),
    "fp8, with scales that divide": fp8_by_gptqmodel,
    "bitsandbytes nf4": bitsandbytes("nf4", True),
    "bitsandbytes fp4": bitsandbytes("fp4", False),
    "compressed-tensors int4": compressed("W4A16", "pack-quantized"),
    "compressed-tensors int4, with zeros": compressed("W4A16_ASYM", "pack-quantized", group_size=32),
    "compressed-tensors int8": compressed("W8A8", "int-quantized"),
    "compressed-tensors float8": compressed("FP8_DYNAMIC", "float-quantized"),
    "compressed-tensors float8, by tensor": compressed("FP8", "float-quantized"),
    "compressed-tensors float8, by block": compressed("FP8_BLOCK", "float-quantized", block_structure=[32, 64]),
    "compressed-tensors float4": compressed("NVFP4A16", "nvfp4-pack-quantized"),
    "compressed-tensors float4, MX": compressed("MXFP4A16", "mxfp4-pack-quantized"),
}


@pytest.fixture(scope="module", params=FORMATS)
def written(request, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format")
    model = make_model("qwen3_moe", **SIZES, **EXPERTS | {"moe_intermediate_size": 128}, mlp_only_layers=[0])
    return request.param, FORMATS[request.param](model, tokenizer, folder), folder / "packed"


def test_the_weights_are_the_makers(written):
    name, model, folder = written
    wide = folder.with_name("wide") / "model.safetensors"
    expected = load_file(wide) if wide.exists() else model.state_dict()
    reader = Reader(torch.device("cpu"), 1000, 3000 * DEQUANTISE_BYTES)  # a few rows at a time
    for key, weight in ModelHandle(folder).checkpoint.weights.items():
        # compressed-tensors dequantises NVFP4 in bfloat16, rounding the scale and then the value.
        rounding = 2**-7 if name.endswith("float4") else 1e-6
        torch.testing.assert_close(reader.read(weight, torch.float32), expected[key], rtol=rounding, atol=1e-7)


def test_streamed_scores_are_the_resident_ones(written, tokenizer, request, tmp_path):
    name, model, folder = written
    resident = evaluate(folder, output=tmp_path, **CPU)
    assert load_result(tmp_path).model.quantisation == name.partition(",")[0] and not resident.stats.streamed
    assert any("also quantises activations" in line for line in resident.warnings) == (
        "8" in name and "gptq" not in name
    )
    if not name.endswith("float4"):
        assert_scores(resident, own_logprobs(model, tokenizer), 5e-4)
    request.getfixturevalue("never_resident")
    streamed = evaluate(folder, max_memory="64MiB", **CPU)
    assert (streamed.stats.path, streamed.stats.streamed) == (resident.stats.path, True)
    assert_scores(streamed, torch.tensor([question.logprobs for question in resident.questions]), 5e-4)


def test_weights_that_stay_quantised_give_the_same_bits(written):
    assert_same_when_it_stays_quantised(written[2])


def assert_same_when_it_stays_quantised(folder):
    """Returns the parameters and buffers."""
    engine = Engine(ModelHandle(folder), EngineOptions(device="cpu"))
    blocks = QuantisedBlocks(*engine.source.skeleton(), dequantise_bytes=2**20)
    expected = load_whole(engine.handle.checkpoint, engine.device, torch.float32, asked=True, quiet=True).state_dict()
    with blocks.dequantised(expected):
        torch.testing.assert_close(blocks.model.base.state_dict(), expected, rtol=0, atol=0)
    assert any(parameter.isnan().all() for parameter in blocks.model.blocks[1].parameters())
    assert blocks.nbytes == pytest.approx(engine.source.sizes[1].resident, rel=0.01)
    return expected


def test_they_are_dequantised_on_a_gpu_too(written, gpu):
    weights = ModelHandle(written[2]).checkpoint.weights
    for weight in [weight for key, weight in weights.items() if ".0.mlp" in key]:
        on_cpu, on_gpu = (
            Reader(device, 2**16, 2**20).read(weight, torch.float32) for device in (torch.device("cpu"), gpu)
        )
        torch.testing.assert_close(on_gpu.cpu(), on_cpu)


def test_streamed_weights_that_fit_stay_on_the_device(tokenizer, tmp_path, gpu, never_resident, reads):
    model = integers("awq")(make_model("llama", **SIZES), tokenizer, tmp_path)
    engine = Engine(ModelHandle(tmp_path / "packed"), EngineOptions(max_memory="400MiB"))
    first, second = (score_pairs(engine, [("The heart is", " a pump")], 100, False) for _ in range(2))
    assert first == second and set(reads.values()) == {1}
    assert_scores(evaluate(tmp_path / "packed", max_memory="400MiB", **QUICK), own_logprobs(model, tokenizer), 5e-4)


def test_a_format_stated_for_the_text_side_alone(tokenizer, tmp_path):
    from tests.engine.test_streaming import BY_NAME

    model, folder = BY_NAME["Qwen3-VL"].model(), tmp_path / "packed"
    wide = {"quant_method": "fbgemm_fp8"}
    tensors = {key: x.clone() for key, x in load_file(saved(model, tokenizer, folder) / "model.safetensors").items()}
    key = next(key for key in tensors if key.endswith("0.mlp.up_proj.weight"))
    tensors |= {
        key: (4 * tensors[key]).to(torch.float8_e4m3fn),
        f"{key}_scale": torch.full((len(tensors[key]), 1), 0.25),
    }
    model.get_decoder().layers[0].mlp.up_proj.weight.data = tensors[key].float() / 4
    save_file(tensors, folder / "model.safetensors")
    edit_config(
        folder,
        text_config=json.loads((folder / "config.json").read_text())["text_config"] | {"quantization_config": wide},
    )
    result = evaluate(folder, **CPU)
    assert result.model.quantisation == "fp8"
    assert_scores(result, own_logprobs(model, tokenizer))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda name, x: None if name.endswith("0.mlp.up_proj.qzeros") else x,
            r"but no model\.layers\.0\.mlp\.up_proj\.qzeros",
        ),
        (
            lambda name, x: x[1:] if name.endswith("0.mlp.up_proj.qzeros") else x,
            r"up_proj\.qzeros in model\.safetensors has shape",
        ),
    ],
)
def test_a_missing_or_misshapen_part_is_named(tokenizer, tmp_path, damage, message):
    integers("awq")(make_model("llama", **SIZES), tokenizer, tmp_path)
    edit_tensors(tmp_path / "packed", lambda own: {k: y for k, x in own.items() if (y := damage(k, x)) is not None})
    with pytest.raises(ModelError, match=message):
        evaluate(tmp_path / "packed", **CPU)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "exl9"}, "neither mmlu_fast nor transformers knows, exl9"),
        ({"group_size": 64, "bits": 4}, "knows, one with no quant_method"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "is rotated at run time"),
    ],
)
def test_formats_that_cannot_be_loaded_are_named(llama, tokenizer, tmp_path, config, message):
    edit_config(saved(llama, tokenizer, tmp_path), quantization_config=config)
    with pytest.raises(ModelError, match=message):
        evaluate(tmp_path, **CPU)


@pytest.mark.parametrize(
    "layout",
    [
        {"quant_method": "awq", "version": "gemv"},
        {"format": "gptq_p", "bits": 3},
        {"bits": 5},
        {"dynamic": {"+:.*down_proj": {"bits": 6}}},
        {"pack_dtype": "int16"},
    ],
    ids=str,
)
def test_other_layouts_are_left_to_their_library(llama, tokenizer, tmp_path, layout):
    edit_config(saved(llama, tokenizer, tmp_path), quantization_config={"quant_method": "gptq", "bits": 4} | layout)
    with pytest.raises(BudgetError, match=r"cannot be streamed: its format, \w+ .-bit, is one that only its own"):
        evaluate(tmp_path, max_memory="100KiB", **CPU)


def test_scales_that_fit_both_sides_of_square_experts_are_refused(tmp_path):
    def layout_with(scales):
        codes = torch.zeros(2, 8, 8, dtype=torch.float8_e4m3fn)
        save_file({"down_proj": codes, "down_proj_weight_scale": scales}, path := tmp_path / "model.safetensors")
        return fp8_weights(read_header(path), {})[0].dequantise

    assert layout_with(torch.ones(2, 8, 1)).block_rows == layout_with(torch.ones(2, 1, 8)).block_columns == 1
    with pytest.raises(ModelError, match=r"down_proj_weight_scale .* each row or for each column"):
        layout_with(torch.ones(2, 8))


@pytest.mark.parametrize("bits", range(1, 9))
def test_fields_of_any_width(bits):
    values = torch.randint(2**bits, (3, 64), generator=torch.Generator().manual_seed(bits))
    assert torch.equal(fields(words_of(values, bits), bits), values.to(torch.uint8))
