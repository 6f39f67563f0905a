import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmlu_fast import choice_softmax, token_logprobs
from mmlu_fast.kernels import scan as scan_module
from mmlu_fast.kernels import tuning
from mmlu_fast.kernels.token_logprobs import scan_vocabulary
from tests.kernels.cases import backends, dtypes, exact_logits, far_apart, needs_gpu, noise, pick

both = pytest.mark.parametrize("kernel", [choice_softmax, token_logprobs])


def assert_right(kernel, hidden, weight, ids, backend, **head):
    """Every dtype is held to float32's error, since the inputs are exact and the sums are float32."""
    logits = exact_logits(hidden, weight, **head)
    expected = pick(logits, ids).softmax(1) if kernel is choice_softmax else pick(logits.log_softmax(1), ids)
    found = kernel(hidden, weight, ids, backend=backend, **head)
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=1e-5)


@both
@backends
@dtypes
@pytest.mark.parametrize(
    ("rows", "width", "vocabulary", "ids_shape"),
    [
        (1, 1, 2, (2,)),
        (19, 300, 333, (4,)),
        (70, 64, 1100, (26,)),
        (5, 70, 130, (5, 26)),
        (3, 520, 9, (3, 3)),
        (17, 40, 300, (256,)),
        (2, 40, 300, (2, 200)),
    ],
)
def test_matches_float64(kernel, backend, dtype, rows, width, vocabulary, ids_shape):
    hidden = noise(rows, width, dtype=dtype, backend=backend)
    weight = noise(vocabulary, width, dtype=dtype, backend=backend, seed=1) * width**-0.5
    ids = torch.randint(vocabulary, ids_shape, generator=torch.Generator().manual_seed(0))
    assert_right(kernel, hidden, weight, ids, backend)
    ids[..., 1] = -1
    bias = noise(vocabulary, dtype=dtype, backend=backend)
    assert_right(kernel, hidden, weight, ids, backend, bias=bias, scale=2.5, softcap=6.0)


@both
@backends
@pytest.mark.parametrize("ids_shape", [(4,), (2, 3, 4)])
@pytest.mark.parametrize(("states", "weights"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_a_batch_and_mixed_dtypes(kernel, backend, ids_shape, states, weights):
    hidden, weight = (
        noise(2, 4, 40, dtype=states, backend=backend)[:, 1:],
        noise(90, 40, dtype=weights, backend=backend),
    )
    ids = torch.randint(90, ids_shape, generator=torch.Generator().manual_seed(0))
    rows = hidden.flatten(0, 1), weight / 4, ids if ids.ndim == 1 else ids.flatten(0, 1)
    assert_right(kernel, *rows, backend)
    assert torch.equal(kernel(hidden, weight / 4, ids, backend=backend), kernel(*rows, backend=backend).view(2, 3, 4))


@both
@backends
@pytest.mark.parametrize("ids", [[3, 0, 39], [[1, 2, 3]] * 7])
def test_any_stride(kernel, backend, ids):
    hidden, weight = noise(48, 14, backend=backend).T[::2, ::2], noise(24, 80, backend=backend).T[1::2]
    ids = torch.tensor(ids, dtype=torch.int32).repeat_interleave(2, -1)[..., ::2]
    assert_right(kernel, hidden, weight, ids, backend, bias=noise(120, backend=backend)[::3])


@both
@backends
@pytest.mark.parametrize("dimension", [0, 1])
def test_offsets_past_32_bits(kernel, backend, dimension):
    hidden, weight = (noise(n, 5, dtype=torch.float16, backend=backend) for n in (3, 4))
    for ids in (torch.tensor([3, 0]), torch.tensor([[3, 0]] * 3)):
        assert_right(kernel, far_apart(hidden, dimension), far_apart(weight, dimension), ids, backend)


@backends
def test_argmax_is_the_first_of_equals_across_splits(backend, monkeypatch):
    monkeypatch.setattr(scan_module, "_PARTIAL_BYTES", 144)
    monkeypatch.setattr(scan_module, "_TILE_LOGITS", 400)
    hidden, weight = noise(4, 16, backend=backend), noise(1300, 16, backend=backend)
    weight[[5, 70, 1290]], weight[1299] = 9 * hidden[0], 9 * hidden[1]
    scan = scan_vocabulary(hidden, weight, [5], argmax=True, backend=backend)
    logits = exact_logits(hidden, weight)
    assert scan.top_id.tolist() == [5, 1299, *logits[2:].argmax(1).tolist()]
    torch.testing.assert_close(scan.lse, logits.logsumexp(1).float())
    torch.testing.assert_close(scan.top_logit, logits.amax(1).float())


@backends
def test_many_tokens_and_many_row_blocks(backend, monkeypatch):
    weight = noise(70, 8, backend=backend)
    assert_right(token_logprobs, noise(2, 8, backend=backend), weight, torch.arange(70), backend)
    monkeypatch.setattr(tuning, "vocabulary_tile", lambda *_: tuning.Tile(16, 64, 4, 2, 16))
    assert_right(token_logprobs, noise(16 * 17 + 1, 8, backend=backend), weight, torch.tensor([69]), backend)


@both
@backends
def test_huge_logits_masked_tokens_and_nan(kernel, backend):
    hidden, weight = noise(3, 8, backend=backend).round() * 64, noise(200, 8, backend=backend).round()
    bias = torch.zeros_like(weight[:, 0])
    bias[:128] = -torch.inf
    assert_right(kernel, hidden, weight, torch.tensor([0, 150, 199]), backend, bias=bias)
    hidden[1, 2] = torch.nan
    assert kernel(hidden, weight, [0, 1], backend=backend).isnan().all(1).tolist() == [False, True, False]


@backends
def test_no_rows_and_no_present_choice(backend):
    hidden, weight = noise(2, 8, backend=backend), noise(5, 8, backend=backend)
    for kernel, absent in ((choice_softmax, 0.0), (token_logprobs, -torch.inf)):
        assert kernel(hidden[:0], weight, [0, 1], backend=backend).shape == (0, 2)
        assert kernel(hidden, weight, [[-1, -1], [0, 1]], backend=backend)[0].tolist() == [absent] * 2


def test_native_upcasts_every_float16():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)[:, None]
    weight = torch.tensor([[1.0], [0.0]], dtype=torch.float16)
    for scale in (1e-4, 1.0, 1e5):
        found, expected = (choice_softmax(values, weight, [0, 1], scale=scale, backend=b) for b in ("native", "torch"))
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_no_tensor_is_rows_by_vocabulary():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = noise(3000, 4), noise(9000, 4)
    with Largest() as largest:
        token_logprobs(hidden, weight, [0])
    assert 0 < largest.elements <= 2**20


@both
@backends
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [0, 5]}, "token id 5 is outside"),
        ({"ids": [-2, 1]}, "token id -2 is outside"),
        ({"ids": [0.0, 1.0]}, "integer dtype"),
        ({"ids": [[0, 1]] * 2}, r"\[3, choices\]"),
        ({"hidden": torch.zeros(8)}, "hidden must have shape"),
        ({"hidden": torch.zeros(3, 8).double()}, "float64"),
        ({"weight": torch.zeros(5, 7)}, r"weight must have shape \[vocabulary, 8\]"),
        ({"weight": torch.zeros(5, 8).double()}, "weight must have dtype"),
        ({"weight": torch.zeros(5, 8, device="meta")}, "weight is on the meta device"),
        ({"bias": torch.zeros(4)}, "bias must have shape"),
        ({"softcap": 0}, "softcap"),
        ({"scale": float("nan")}, "scale"),
        ({"backend": "fast"}, "backend must be"),
    ],
)
def test_bad_arguments(kernel, backend, change, message):
    args = {"hidden": noise(3, 8), "weight": noise(5, 8), "ids": [0, 1], "backend": backend} | change
    with pytest.raises((ValueError, TypeError), match=message):
        kernel(args.pop("hidden"), args.pop("weight"), args.pop("ids"), **args)


@pytest.mark.parametrize("choices", [1, 257])
def test_choice_count(choices):
    with pytest.raises(ValueError, match="2 to 256"):
        choice_softmax(noise(3, 8), noise(5, 8), [0] * choices)


@needs_gpu
@both
def test_bad_id_on_the_gpu_is_an_assertion(kernel):
    code = (
        "import torch, mmlu_fast; x = torch.ones(4, 16).cuda();"
        f"print(mmlu_fast.{kernel.__name__}(x, x, torch.tensor([0, 4]).cuda()).cpu())"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode and "outside the vocabulary" in run.stdout + run.stderr
