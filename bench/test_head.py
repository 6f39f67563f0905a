import pytest
import torch

from bench.setting import DEVICE, SHAPE, TINY, assert_agree, gpu_only, noise
from mmlu_fast import choice_softmax, token_logprobs

sizes = pytest.mark.parametrize("rows", [8, 70] if TINY else [64, 1024, 14042])


@pytest.fixture(scope="module")
def weight():
    return noise(SHAPE.vocabulary, SHAPE.width, scale=SHAPE.width**-0.5)


@pytest.fixture
def ids():
    return torch.tensor([330, 389, 340, 422], device=DEVICE)


@sizes
@pytest.mark.parametrize("way", ["ours", "gathered rows", "full logits"])
def test_choice_softmax(time_kernel, weight, ids, rows, way):
    hidden = noise(rows, SHAPE.width)
    ways = {
        "ours": lambda: choice_softmax(hidden, weight, ids),
        "gathered rows": lambda: (hidden @ weight[ids].T).float().softmax(-1),
        "full logits": lambda: (hidden @ weight.T)[:, ids].float().softmax(-1),
    }
    assert_agree(ways["ours"](), ways["gathered rows" if way == "ours" else way]())
    time_kernel(f"choice_softmax, {rows} rows", ways[way], moved=hidden.nbytes)


def loss_of(way):
    """These peers score one token a row, where we score four."""
    if way == "cut-cross-entropy":
        loss = pytest.importorskip("cut_cross_entropy").linear_cross_entropy
        return lambda hidden, weight, labels: loss(hidden, weight, labels, reduction="none")
    loss = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss(reduction="none")
    return lambda hidden, weight, labels: loss(weight, hidden, labels)


@sizes
@pytest.mark.parametrize(
    "way",
    [
        "ours",
        "log_softmax",
        "bare product",
        *(pytest.param(way, marks=gpu_only) for way in ("cut-cross-entropy", "Liger")),
    ],
)
@torch.no_grad()
def test_token_logprobs(time_kernel, weight, ids, rows, way):
    hidden, labels = noise(rows, SHAPE.width), ids[:1].repeat(rows)
    ways = {
        "ours": lambda: token_logprobs(hidden, weight, ids),
        "log_softmax": lambda: (hidden @ weight.T).log_softmax(-1, dtype=torch.float32)[:, ids],
        "bare product": lambda: hidden @ weight.T,
    }
    if way in ways:
        assert_agree(ways["ours"](), ways["log_softmax"]())
    else:
        loss = loss_of(way)
        ways[way] = lambda: loss(hidden, weight, labels)
        assert_agree(ways["ours"]()[:, 0], -ways[way]())
    time_kernel(f"token_logprobs, {rows} rows", ways[way], operations=2 * rows * weight.numel(), moved=weight.nbytes)
