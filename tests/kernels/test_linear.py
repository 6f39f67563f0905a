import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mmlu_fast.kernels import matmul_library
from mmlu_fast.kernels.backends import NATIVE_DTYPES
from mmlu_fast.kernels.linear import Gate, fastest_library, linear
from tests.kernels.cases import far_apart, noise

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


@pytest.fixture(params=NATIVE_DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=matmul_library.LIBRARIES)
def backend(request, dtype):
    if request.param == "onednn" and not matmul_library.has_onednn(dtype):
        pytest.skip(f"oneDNN does not take {dtype} here")
    return request.param


def operands(rows, outputs, width, dtype, seed=0):
    weight = noise(outputs, width, seed=seed + 1) * width**-0.5
    return noise(rows, width, dtype=dtype), weight.to(dtype), noise(outputs, dtype=dtype, seed=seed + 2)


def assert_rounded(found, exact, roundings=1):
    unit = 2e-6 if found.dtype == torch.float32 else torch.finfo(found.dtype).eps / 2
    assert (found - exact).abs().max() <= roundings * unit * exact.abs().max()


@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 7, 33), (128, 96, 64), (301, 203, 130), (70, 50, 4230)], ids=str)
def test_the_matmul(backend, dtype, shape):
    states, weight, bias = operands(*shape, dtype)
    exact = F.linear(states.double(), weight.double(), bias.double())
    found = linear(states, weight, bias, backend=backend)
    assert found.dtype == dtype
    assert_rounded(found, exact)
    sums = linear(states, weight, bias, float32_output=True, backend=backend)
    assert sums.dtype == torch.float32
    assert_rounded(sums, exact)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gate_and_a_residual(backend, dtype, activation):
    (states, *up), (_, *gate) = (operands(150, 101, 70, dtype, seed) for seed in (0, 5))
    gated, opened = (F.linear(states.double(), *(x.double() for x in own)) for own in (gate, up))
    residual = noise(150, 101, dtype=dtype)
    exact = residual + ACTIVATIONS[activation](gated) * opened
    assert linear(states, *up, gate=Gate(*gate, activation), add_into=residual, backend=backend) is residual
    assert_rounded(residual, exact, 3)


def test_strides(backend, dtype):
    states, weight, bias = operands(40, 30, 50, dtype)
    expected = linear(states, weight, bias, backend=backend).double()
    padded = weight if backend == "onednn" else F.pad(weight, (3, 4))[:, 3:-4]  # oneDNN takes no gaps
    spread = states.T.contiguous().T, padded, bias.repeat_interleave(2)[::2]
    assert_rounded(linear(*spread, backend=backend), expected, 2)
    assert_rounded(linear(states, weight.T.contiguous().T, bias), expected, 2)
    assert linear(states[:0], weight).shape == (0, 30)


LAYOUTS = {
    "dense": lambda x: x,
    "by columns": lambda x: x.T.contiguous().T if x.ndim == 2 else x,
    "padded": lambda x: F.pad(x, (3, 4))[..., 3:-4],
    "interleaved": lambda x: torch.stack([x, -x], 1).flatten(0, 1)[::2],
}


def test_every_mixture_of_layouts(backend, dtype, monkeypatch):
    """One operand's layout can send a library down another path."""
    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", backend)
    states, weight, bias = operands(256, 256, 256, dtype)
    exact = F.linear(states.double(), weight.double(), bias.double())
    gated = F.silu(exact) * exact
    for layouts in itertools.product(LAYOUTS.values(), repeat=3):
        x, *own = (lay(tensor) for lay, tensor in zip(layouts, (states, weight, bias), strict=True))
        assert_rounded(linear(x, *own), exact, 2)
        assert_rounded(linear(x, *own, gate=Gate(*own, "silu")), gated, 4)
    assert linear(states[:0], weight).shape == (0, 256)


@pytest.mark.parametrize(("layout", "timed"), [(name, name in ("dense", "by columns")) for name in LAYOUTS])
def test_onednn_is_given_no_weight_with_gaps(layout, timed, monkeypatch, tmp_path):
    """It would take a thousand times as long. Part of a weight that lies by columns, as GPT-2's do, has gaps."""
    if not matmul_library.has_onednn(torch.float32):
        pytest.skip("no oneDNN here")
    given = []
    monkeypatch.delenv("MMLU_FAST_CPU_PRODUCTS", raising=False)
    monkeypatch.setattr(matmul_library, "_chosen", {})
    monkeypatch.setattr(matmul_library, "choices_folder", lambda: tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, w, *_: given.append(w) or F.linear(x, w))
    states, weight, _ = operands(512, 1024, 768, torch.float32)
    weight = LAYOUTS[layout](weight)
    fastest_library(states, weight, Gate(weight, None, "silu"))
    assert any(len(part) < len(weight) for part in given) == timed
    assert all((part if layout == "dense" else part.T).is_contiguous() for part in given)


def test_offsets_past_32_bits():
    states, weight, _ = operands(20, 9, 32, torch.bfloat16)
    own = partial(linear, backend="native")
    assert torch.equal(own(far_apart(states, 0), far_apart(weight, 0)), own(states, weight))


def test_a_rows_result_depends_on_neither_its_neighbours_nor_the_threads(dtype, monkeypatch):
    states, weight, _ = operands(300, 200, 96, dtype)
    expected = linear(states, weight, backend="native")
    states[100] = torch.nan
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    found = linear(states[93:], weight, backend="native")
    assert torch.equal(found[8:], expected[101:]) and torch.equal(found[:7], expected[93:100])
    assert found[7].isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(noise(2, 4), noise(3, 5)), "weight must have shape"),
        (lambda: linear(noise(2, 4), noise(3, 4), noise(4)), "bias must have shape"),
        (lambda: linear(noise(2, 4), noise(3, 4), gate=Gate(noise(4, 4), None, "silu")), "gate's weight must"),
        (lambda: linear(noise(2, 4), noise(3, 4), gate=Gate(noise(3, 4), None, "relu")), "activation must be"),
        (lambda: linear(noise(2, 4), noise(3, 4), add_into=noise(3, 2).T), "contiguous"),
        (lambda: linear(noise(2, 4), noise(6, 4)[::2], backend="onednn"), "does not take"),
        (lambda: linear(noise(2, 4).half(), noise(3, 4).half(), backend="native"), "does not take"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_onednn_is_given_few_numbers_of_rows():
    """It keeps compiled code for each, which would outgrow a small memory budget."""
    if not matmul_library.has_onednn(torch.float32):
        pytest.skip("no oneDNN here")
    states, weight, _ = operands(128, 8, 8, torch.float32)
    with torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(33, 129):
            assert len(linear(states[:rows], weight, backend="onednn")) == rows
    calls = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert {event.input_shapes[0][0] for event in calls if event.input_shapes[1] == [8, 8]} == {64, 96, 128}
