import pytest
import torch
import torch.nn.functional as F

from mmlu_fast.kernels import matmul_library
from mmlu_fast.kernels.add_expert import add_expert_
from mmlu_fast.kernels.backends import NATIVE_DTYPES, native
from tests.kernels.cases import noise


@pytest.fixture(params=matmul_library.LIBRARIES, autouse=True)
def library(request, monkeypatch):
    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", request.param)
    return request.param


def operands(rows, dtype=torch.float32, width=203, inner=70):
    gate, up = (noise(inner, width, seed=seed) * width**-0.5 for seed in (1, 2))
    down = noise(width, inner, seed=3) * inner**-0.5
    states, shares = noise(400, width, dtype=dtype), noise(len(rows), dtype=dtype, seed=4)
    return noise(400, width, seed=5), states, rows, shares, gate.to(dtype), up.to(dtype), down.to(dtype)


@pytest.mark.parametrize("dtype", NATIVE_DTYPES, ids=str)
@pytest.mark.parametrize(
    "rows", [[], [399], list(range(1, 400, 3)), list(range(400)), [7, 3, 5], [2] * 200 + [9]], ids=len
)
def test_only_its_rows_gain_its_share(rows, dtype):
    total, *rest = operands(rows := torch.tensor(rows, dtype=torch.int64), dtype)
    states, _, shares, gate, up, down = (x.double() for x in rest)
    terms = (F.silu(states[rows] @ gate.T) * (states[rows] @ up.T)) @ down.T * shares[:, None]
    exact = total.double().index_add(0, rows, terms)
    assert add_expert_(total, *rest, "silu") is total
    unit = 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    sizes = torch.zeros(400).index_add(0, rows, terms.abs().amax(1).float()) + exact.abs().amax(1) * 2e-6 / unit
    assert ((total - exact).abs().amax(1) <= 3 * unit * sizes).all()
    untouched = ~torch.isin(torch.arange(400), rows)
    assert torch.equal(total[untouched], exact[untouched].float())


def test_distinct_rows_are_not_copied_where_the_native_product_is_chosen(library, monkeypatch):
    calls, product = [], native.linear
    monkeypatch.setattr(native, "linear", lambda **args: calls.append(args) or product(**args))
    for rows, in_place in (([1, 4, 6], library == "native"), ([1, 4, 4], False)):
        add_expert_(*operands(rows := torch.tensor(rows)), "silu")
        assert bool(calls and calls[-1]["to_rows"] == rows.data_ptr()) == in_place


@pytest.mark.parametrize("rows", [[0, 400], [-1, 3]])
def test_a_row_that_is_not_there(rows):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        add_expert_(*operands(torch.tensor(rows)), "silu")
