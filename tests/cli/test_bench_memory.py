"""What `bench` and `doctor` cannot hold is refused before it is allocated."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from mmlu_fast.benchmark.models import whole_model
from mmlu_fast.cli import main
from mmlu_fast.engine.model.handle import ModelHandle
from mmlu_fast.engine.model.traits import held_bytes
from mmlu_fast.errors import BudgetError
from tests.engine.test_quantised import WIDE, bitsandbytes_folder
from tests.tiny import make_model

CPU = torch.device("cpu")


@pytest.fixture
def leave_free(monkeypatch):
    return lambda size: monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=size))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        # 134,515,008 parameters, as SmolLM2-135M has.
        (["bench", "--shape=135m", "--data=sample"], "30 layer(s) in float32 needs at least 514MiB"),
        (["bench", "--shape=135m", "--data=sample", "--layers=1"], "1 layer(s) in float32 needs at least 122MiB"),
        (["doctor", "--shape=135m"], "timing the kernels at this shape needs at least 106MiB"),
    ],
)
def test_a_shape_too_large(leave_free, capsys, words, message):
    leave_free(100 * 2**20)
    assert main([*words, "--device=cpu"]) == 2
    error = capsys.readouterr().err
    assert message in error and "cpu has 100MiB free" in error and "smaller --shape" in error


def test_a_model_too_large_is_refused_from_its_config(leave_free, capsys, llama, llama_folder, tmp_path):
    bare = shutil.copytree(llama_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    leave_free(held_bytes(llama) - 1)
    assert main(["bench", str(bare), "--data=sample", "--device=cpu"]) == 2
    assert "mmlu-fast run, which streams" in capsys.readouterr().err
    leave_free(held_bytes(llama))
    model = whole_model(ModelHandle(llama_folder).checkpoint, CPU, torch.float32, asked=False)
    assert torch.equal(model.lm_head.weight, llama.lm_head.weight)


def test_nf4_stays_packed_where_it_does_not_fit_widened(leave_free, tokenizer, tmp_path):
    packed, folder = bitsandbytes_folder(tokenizer, tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    wide = held_bytes(make_model("llama", **WIDE))

    def kind_of_layer(free):
        leave_free(free)
        model = whole_model(ModelHandle(folder).checkpoint, CPU, torch.float32, asked=False)
        return type(model.model.layers[0].mlp.up_proj).__name__

    assert (kind_of_layer(wide), kind_of_layer(wide - 1)) == ("Linear", "Linear4bit")
    with pytest.raises(BudgetError, match="needs at least"):
        kind_of_layer(held_bytes(packed) // 2)
