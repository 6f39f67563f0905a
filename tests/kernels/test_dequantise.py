"""The kernels against their references. tests/engine has the references against each format's maker."""

import pytest
import torch

from mmlu_fast.kernels.dequantise import dequantise_into
from mmlu_fast.kernels.dequantise.integers import Gptq
from mmlu_fast.kernels.dequantise.scaled import FLOAT8_TYPES, Scaled
from tests.kernels.cases import device_for, far_apart, needs_triton
from tests.kernels.quantised_formats import OPTIONS, PUBLISHED, random_parts

pytestmark = needs_triton
DEVICE = device_for("triton")
RAGGED_COLUMNS = {"FP8": 133, "odd blocks": 133, "GPTQ": 136, "NF4": 136, "5 bits, reordered": 133, "AWQ": 128}


@pytest.mark.parametrize("name", PUBLISHED | OPTIONS)
def test_the_kernel_gives_the_references_bits_and_writes_nothing_else(name):
    layout = (PUBLISHED | OPTIONS)[name][0]
    rows = 72 if name in ("AWQ", "paired heads") else 131 if name == "FP8" else 67
    columns = RAGGED_COLUMNS.get(name, max(160, getattr(layout, "block_values", 0)))
    _, parts = random_parts(name, rows=rows, columns=columns, matrices=2, device=DEVICE)
    found, expected = torch.zeros(2, 2, rows + 2, columns + 3, device=DEVICE)
    dequantise_into(found[:, 1:-1, 3:], layout, parts, backend="triton")
    dequantise_into(expected[:, 1:-1, 3:], layout, parts, backend="torch", most_values=5000)
    assert torch.equal(found, expected) and expected[:, 1:-1, 3:].count_nonzero() > rows * columns


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_rounded_once_into_a_transposed_stack_that_shares_a_scale(dtype):
    layout, (codes, scales, factors) = random_parts("NVFP4", rows=9, columns=48, matrices=3, device=DEVICE)
    parts, exact = [codes, scales, factors[0]], torch.empty(3, 9, 48, device=DEVICE)
    found = dequantise_into(exact.new_empty(3, 48, 9, dtype=dtype).mT, layout, parts, backend="triton")
    assert torch.equal(found, dequantise_into(exact, layout, parts, backend="torch").to(dtype))


@pytest.mark.parametrize("dtype", FLOAT8_TYPES, ids=str)
def test_every_byte_of_a_small_float(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(dtype).view(1, 256)
    out, one = torch.empty(1, 256, device=DEVICE), torch.ones(1, device=DEVICE)
    dequantise_into(out, Scaled(code_type=FLOAT8_TYPES[dtype]), [codes, one], backend="triton")
    torch.testing.assert_close(out, codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dimension", [0, 1, 2])
def test_offsets_past_32_bits(dimension):
    layout, parts = random_parts("GGUF Q8_0", rows=3, columns=32, matrices=3, device=DEVICE)
    expected = dequantise_into(
        torch.empty(3, 3, 32, dtype=torch.float16, device=DEVICE), layout, parts, backend="torch"
    )
    out = far_apart(torch.zeros_like(expected), dimension)
    assert torch.equal(dequantise_into(out, layout, parts, backend="triton"), expected)


def test_a_group_that_is_not_there_gives_nan():
    layout, parts = random_parts("GPTQ", rows=8, columns=128, device=DEVICE)
    parts[3][0, 5:7] = torch.tensor([-1, 10**9])
    found = dequantise_into(torch.empty(8, 128, device=DEVICE), layout, parts, backend="triton")
    assert found.isnan().all(0).nonzero().flatten().tolist() == [5, 6]


def test_parts_that_do_not_fit_are_refused():
    layout, (codes, scales, zeros) = random_parts("AWQ", rows=8, columns=256)
    with pytest.raises(ValueError, match=r"scales must have shape \[2, 8\]"):
        dequantise_into(torch.empty(8, 256), layout, [codes, scales[:, :1], zeros])
    with pytest.raises(ValueError, match="needs the parts codes, scales, zeros"):
        dequantise_into(torch.empty(8, 256), layout, [codes, scales])
    with pytest.raises(TypeError, match=r"codes must have dtype torch\.int32"):
        dequantise_into(torch.empty(8, 256), layout, [codes.byte(), scales, zeros])


@pytest.mark.parametrize("name", [*list(PUBLISHED)[:7], "GGUF Q8_0", "GGUF Q4_K"])
def test_one_launch_and_at_most_four_bytes_a_value(name, simulate):
    gpu, launches = simulate(capability=(7, 5)), []
    layout, parts = random_parts(name, rows=128, columns=256, device="cuda")
    out = dequantise_into(torch.empty(128, 256, dtype=torch.float16, device="cuda"), layout, parts)  # and its check
    gpu.on_launch, waits = lambda name, tensors, count, traffic: launches.append((count, traffic)), gpu.waits.total()
    dequantise_into(out, layout, parts)
    ((count, traffic),) = launches
    assert count == 1 and 2 < traffic / out.numel() <= 4 and gpu.waits.total() == waits


def test_a_wrong_kernel_is_passed_over(simulate, monkeypatch):
    simulate()
    layout, parts = random_parts("GPTQ, 8 bits", rows=8, columns=64, device="cuda")

    class Forgetful:
        """A kernel that leaves out the 1 which the format's first version takes from each zero."""

        __name__ = Gptq.kernel.__name__

        def __getitem__(self, grid, kernel=Gptq.kernel):
            return lambda *args, **named: kernel[grid](*args, **named | {"ZERO_OFFSET": 0})

    monkeypatch.setattr(Gptq, "kernel", Forgetful())
    with pytest.warns(UserWarning, match="dequantise_into: its triton back end is off by"):
        found = dequantise_into(torch.empty(8, 64, device="cuda"), layout, parts)
    assert torch.equal(found, dequantise_into(torch.empty_like(found), layout, parts, backend="torch"))
