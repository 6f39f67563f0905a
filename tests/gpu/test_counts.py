"""What the simulated device counts, and the benchmark that holds those counts against a record."""

from dataclasses import replace

import pytest
import torch

from bench.counts.cases import CASES
from bench.counts.count import count
from bench.counts.record import TRAFFIC_AIMS, read_record, rises
from bench.counts.sparse_weights import ROW_STEP, SkipZeroRows
from mmlu_fast.kernels.rotary import rotary_


@pytest.mark.parametrize(
    ("capability", "dtype", "waits", "launches"),
    [
        ((9, 0), torch.bfloat16, 0, 1),
        ((10, 0), torch.bfloat16, 0, 1),
        ((9, 0), torch.float16, 1, 3),
        ((8, 0), torch.bfloat16, 1, 3),
        ((12, 0), torch.bfloat16, 1, 3),
    ],
)
def test_a_grouped_matmul_waits_where_torch_has_no_kernel(simulate, capability, dtype, waits, launches):
    gpu = simulate(capability=capability)
    rows, weights = (torch.ones(shape, dtype=dtype, device="cuda") for shape in [(6, 16), (3, 16, 16)])
    torch._grouped_mm(rows, weights, offs=torch.arange(2, 7, 2, dtype=torch.int32, device="cuda"))
    assert (gpu.waits.total(), gpu.launches["_grouped_mm"]) == (waits, launches)


@pytest.mark.parametrize(("experts", "waits"), [(4, 0), (1, 1)])
def test_histc_waits_when_it_has_no_range(simulate, experts, waits):
    gpu = simulate()
    torch.histc(torch.zeros(5, dtype=torch.int32, device="cuda"), bins=experts, min=0, max=experts - 1)
    assert gpu.waits.total() == waits


def test_traffic_and_bus_bytes(simulate):
    gpu, traffic = simulate(), {}
    states, table = torch.ones(8, 2, 16).cuda(), torch.ones(8, 16, device="cuda")
    rows = torch.arange(2, device="cuda")
    gpu.on_launch = lambda name, tensors, launches, size: traffic.update({name: size})
    rotary_(states, table, table, backend="triton")
    torch.mul(table, table[:1].expand(8, 16), out=table)
    (table[rows] @ table.T).cpu()
    assert traffic == {"_rotary_kernel": 2 * 1024 + 2 * 512, "mul": 512 + 64 + 512, "index": 256, "mm": 0, "copy_": 0}
    assert gpu.bus_bytes == {"to device": 1024, "to host": 64}


@pytest.mark.parametrize("transposed", [False, True])
def test_skipping_zero_rows_changes_no_result(transposed):
    weight, states = torch.zeros(1024, 1024), torch.randn(3, 1024)
    weight[::ROW_STEP].normal_()
    weight = weight.T if transposed else weight
    with SkipZeroRows():
        found = torch.addmm(states, states, weight)
    torch.testing.assert_close(found, states + states @ weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "aim"), TRAFFIC_AIMS.items())
def test_the_record_meets_the_aims(name, aim):
    recorded = read_record()["cases"][name]
    assert (recorded["path"], recorded["host_waits"]) == ("fused", 0) and recorded["traffic_bytes"] <= aim


def test_an_added_operation_is_a_rise(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("simulates a GPU; hide the real one with CUDA_VISIBLE_DEVICES=")
    case = replace(CASES[0], streamed=False)
    recorded = read_record()["cases"][case.name]
    assert rises(recorded, recorded) == []
    addmm = torch.addmm

    def wasteful_addmm(residual, *operands, **options):
        residual.sum().item()
        return addmm(residual, *operands, **options)

    monkeypatch.setattr(torch, "addmm", wasteful_addmm)
    counts, _ = count(case)
    assert [rise.split()[0] for rise in rises(counts, recorded)] == ["launches", "host_waits", "traffic_bytes"]
    assert rises(recorded | {"path": "tree"}, recorded) == ["its path fell from fused to tree"]
