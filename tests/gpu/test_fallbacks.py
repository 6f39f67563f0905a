"""A kernel that fails, or is wrong, costs speed and earns a warning; it neither ends a run nor spoils it."""

import json
from unittest.mock import patch

import pytest
import torch

from mmlu_fast import choice_softmax, evaluate
from mmlu_fast.benchmark import doctor
from mmlu_fast.cli import main
from mmlu_fast.errors import KernelError, recorded_warnings
from mmlu_fast.kernels import choice_softmax as choice_module
from mmlu_fast.kernels import dispatch, tuning
from mmlu_fast.kernels.tree_layout import TreeLayout
from tests.simulated_gpu import launches
from tests.tiny import QUICK, assert_scores, logprobs_of, make_model, own_logprobs

KERNELS = {
    "_choice_softmax_kernel": "choice_softmax",
    "_finish_kernel": "token_logprobs",
    "_tree_attention_kernel": "tree_attention",
    "_rms_norm_kernel": "rms_norm",
    "_rotary_kernel": "rotary_",
    "_gated_activation_kernel": "gated_activation_",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def spoil(monkeypatch, change):
    """`change` is given each launch's kernel, arguments and right outputs, and returns what it writes."""
    own = launches._stand_in
    monkeypatch.setattr(launches, "_stand_in", lambda name, args: change(name, args, own(name, args)))


def quietly(*args, **settings):
    with recorded_warnings(silent=True):
        return evaluate(*args, **QUICK | settings)


@pytest.mark.parametrize("path", ["fused", "plain"])
def test_when_triton_fails_the_true_cause_is_given_and_the_run_goes_on(llama, tokenizer, simulate, monkeypatch, path):
    def fail(*_):
        raise RuntimeError("at 3:4: def kernel(") from ValueError("ptxas does not know sm_130")

    gpu, expected = simulate(), own_logprobs(llama, tokenizer)
    spoil(monkeypatch, fail)
    for _ in range(2):  # the second run's result has to say so too
        result = quietly(llama.cuda(), tokenizer, path=path)
        warned = [message for message in result.warnings if "ptxas does not know sm_130" in message]
        assert len(warned) >= (6 if path == "fused" else 2) and not any("compiler" in message for message in warned)
        assert result.stats.path == path
        assert_scores(result, expected)
    assert path == "plain" or "its sdpa back end" in next(message for message in warned if "tree_attention" in message)
    assert gpu.launches["_choice_softmax_kernel"] == 1


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_wrong_kernel_is_caught(llama, tokenizer, simulate, monkeypatch, kernel):
    simulate()
    expected = own_logprobs(llama, tokenizer)
    spoil(monkeypatch, lambda name, _, right: [right[0].roll(1, -1), *right[1:]] if name == kernel else right)
    result = quietly(llama.cuda(), tokenizer)
    assert {message.partition(":")[0] for message in result.warnings if "is off by" in message} == {KERNELS[kernel]}
    assert result.stats.path == "fused"
    assert_scores(result, expected)


def test_a_wrong_native_kernel_is_caught_too(llama, tokenizer, monkeypatch):
    monkeypatch.setattr(dispatch, "_faults", {})
    own = choice_module.native.choice_softmax
    with patch.object(
        choice_module.native, "choice_softmax", lambda **args: own(**args | {"scale": 2 * args["scale"]})
    ):
        result = quietly(llama, tokenizer)
    assert any("its native back end is off by" in message for message in result.warnings)
    assert_scores(result, own_logprobs(llama, tokenizer))


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("together", [1, 4])
def test_attentions_check_skips_masks_and_wholly_sees_blocks_with_every_tile(windowed, together):
    from mmlu_fast.kernels.tree_attention import _examples

    defaults = {tile for tiles in tuning.DEFAULTS.values() for name, tile in tiles.items() if "attention" in name}
    for tile in defaults:
        kinds = torch.zeros(3, dtype=torch.bool)
        for *_, layout, options in _examples(torch.zeros, together, 1, 8, 8, windowed, False, False):
            order, counts = layout.schedule(tile.rows // together, tile.columns, options.window)
            masked, visited = counts.T
            kinds |= torch.stack([masked > 0, visited > masked, visited < order.shape[1]]).any(1)
        assert kinds.all(), tile


def test_a_fault_in_attentions_unmasked_loop_alone_is_caught(simulate, monkeypatch):
    from mmlu_fast.kernels.tree_attention import tree_attention

    simulate(interpret=True)
    own = TreeLayout.schedule

    def without_whole_blocks(self, *args):
        order, counts = own(self, *args)
        return type(own(self, *args))(order, counts[:, :1].repeat(1, 2))

    monkeypatch.setattr(TreeLayout, "schedule", without_whole_blocks)
    x, rows = torch.randn(3, 1, 16, device="cuda"), torch.arange(3, dtype=torch.int32, device="cuda")
    with pytest.warns(UserWarning, match="tree_attention: its triton back end is off by"):
        tree_attention(x, x, x, TreeLayout(rows, rows, torch.full_like(rows, 3)))


def test_a_kernel_is_checked_once_and_a_back_end_by_name_is_not_replaced(simulate, monkeypatch):
    gpu, x = simulate(), torch.randn(8, 16)
    for _ in range(3):
        choice_softmax(x.cuda(), x.cuda(), [0, 1])
    assert gpu.launches["_choice_softmax_kernel"] == 1 + 3
    spoil(monkeypatch, lambda *_: 1 / 0)
    with pytest.raises(KernelError, match="ZeroDivisionError"):
        choice_softmax(x.cuda(), x.cuda(), [0, 1], backend="triton")
    with pytest.warns(UserWarning, match="ZeroDivisionError"):  # it fails only after it has passed its check
        torch.testing.assert_close(choice_softmax(x.cuda(), x.cuda(), [0, 1]).cpu(), choice_softmax(x, x, [0, 1]))


@pytest.mark.filterwarnings("error:self-check", "error:.*doctor")
def test_a_t4_takes_sdpa_and_cublas(tokenizer, simulate):
    gpu, model = simulate(capability=(7, 5)), make_model("mistral", sliding_window=40).half()
    expected = logprobs_of(evaluate(model, tokenizer, **QUICK))
    assert_scores(evaluate(model.cuda(), tokenizer, **QUICK), expected, 0.05)
    assert {"sdpa", "cublas"} < dispatch.checked_backends().keys()
    assert (
        gpu.launches["_rms_norm_kernel"] and not gpu.launches["_tree_attention_kernel"] + gpu.launches["_scan_kernel"]
    )


@pytest.fixture
def run_doctor(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_SECONDS", 0)

    def run(*flags):
        status = main(["doctor", "--shape=tiny", *flags])
        return status, capsys.readouterr().out

    return run


def test_doctor_names_the_machine_and_every_kernel(gpu, run_doctor):
    status, text = run_doctor()
    assert status == 0 and torch.cuda.get_device_name() in text and torch.__version__.partition("+")[0] in text
    assert text.count("passed") == len(tuning.DEFAULTS["hopper"]) and "GFLOP/s" in text
    assert text.splitlines()[-1] == f"Verdict: all {text.count('passed')} kernels work on this machine."
    kernels = json.loads(run_doctor("--json", "--device=cpu")[1])["kernels"]
    assert {kernel["backend"] for kernel in kernels} == {"native"}
    assert all(kernel["rate"] > 0 < kernel["limit"] for kernel in kernels)
    assert run_doctor("--tune", "--device=cpu")[0] == 2


def test_doctor_fails_on_a_wrong_kernel(simulate, monkeypatch, run_doctor):
    simulate()
    spoil(monkeypatch, lambda name, _, right: [-right[0]] if name == "_rotary_kernel" else right)
    status, text = run_doctor()
    assert status == 1 and text.count("FELL BACK") == 1 and "rotary: its triton back end is off by" in text
    assert text.splitlines()[-1].startswith("Verdict: 1 of") and "fell back (rotary)" in text.splitlines()[-1]


def test_tuning_keeps_the_fastest_tile_that_is_right_for_that_card(simulate, monkeypatch, run_doctor):
    simulate()
    device = torch.device("cuda", 0)

    def fewer_warps_are_faster(work, device, seconds):
        work()
        return {2: 1.0, 8: 2.0}.get(tuning.tiles(device)["rotary"].warps, 3.0)

    monkeypatch.setattr(doctor, "seconds_a_call", fewer_warps_are_faster)
    spoil(
        monkeypatch,
        lambda name, args, right: [-right[0]] if (name, args.get("num_warps")) == ("_rotary_kernel", 2) else right,
    )
    assert run_doctor("--tune")[0] == 0
    assert tuning.tiles(device) == tuning.DEFAULTS["hopper"] | {"rotary": tuning.Tile(columns=4096, warps=8)}

    tuning.tiles.cache_clear()
    with patch("torch.cuda.get_device_name", lambda _: "another card"):
        assert tuning.tiles(device) == tuning.DEFAULTS["hopper"]
    tuning.tiles.cache_clear()
    tuning.tuned_file(device).write_text("{")
    with pytest.warns(UserWarning, match="cannot be read"):
        assert tuning.tiles(device) == tuning.DEFAULTS["hopper"]
