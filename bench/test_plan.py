"""What `mmlu-fast plan` says of large models on the whole test, and how long it takes to say it.

Kimi K2 is given with all its shards, as sparse files: it has the most tensors to look through. Python has started and
imported its libraries before the clock does.
"""

import json
from contextlib import nullcontext

import pytest
import transformers

from bench.random_checkpoint import hollow_checkpoint
from bench.setting import TINY
from mmlu_fast.cli import main
from tests.published_shapes import SHAPES, config_of

KIMI_K2 = {"n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
KIMI_K2 |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
# At the sizes that transformers gives their configs by default.
MODEL_TYPES = {
    "DeepSeek-V4": "deepseek_v4",
    "Mistral Small 4": "mistral4",
    "Nemotron-H": "nemotron_h",
    "Inkling": "inkling_text",
    "Apertus": "apertus",
}


@pytest.mark.parametrize("name", ["Qwen3-235B"] if TINY else [*SHAPES, "Kimi K2", *MODEL_TYPES])
def test_plan(benchmark, once, data, tokenizer, tmp_path, capsys, name):
    if "shots_data" in data:
        pytest.skip("needs the real questions, in MMLU_FAST_SHARED")
    gibibytes, weights = SHAPES[name][0] if name in SHAPES else 24, nullcontext()
    if name in MODEL_TYPES:
        transformers.AutoConfig.for_model(MODEL_TYPES[name], dtype="bfloat16").save_pretrained(tmp_path)
    elif name in SHAPES:
        config_of(name, **{"num_hidden_layers": 2, "hidden_size": 128} if TINY else {}).save_pretrained(tmp_path)
    else:
        weights = hollow_checkpoint(config_of("DeepSeek-V3, FP8", **KIMI_K2), tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = [f"--{option}={value}" for option, value in data.items()]
    flags += ["--device=cuda", f"--max-memory={gibibytes}GiB", "--max-host-memory=128GiB", "--dtype=bfloat16"]
    with weights:
        assert once(lambda: main(["plan", str(tmp_path), "--json", *flags])) == 0, capsys.readouterr().err
    facts = json.loads(capsys.readouterr().out)
    kept = ("expected_path", "waves", "host_memory_bytes", "read_bytes", "sent_to_device_bytes", "flop")
    benchmark.extra_info.update({figure: facts.get(figure) for figure in kept}, budget=gibibytes * 2**30)
