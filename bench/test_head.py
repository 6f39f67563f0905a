from functools import partial

import pytest
import torch

from bench.setting import DEVICE, ON_GPU, SHAPE, TINY, assert_agree, gpu_only, noise
from mmlu_fast import choice_softmax, kl_divergence, label_logprobs, token_entropy, token_logprobs
from mmlu_fast.kernels.linear import linear

WAYS = ["ours", "full logits"]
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
    if way == "cut-cross-entropy":
        loss = pytest.importorskip("cut_cross_entropy").linear_cross_entropy
        return lambda hidden, weight, labels: loss(hidden, weight, labels, reduction="none")
    loss = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss(reduction="none")
    return lambda hidden, weight, labels: loss(weight, hidden, labels)


def bare_matmuls(*heads):
    """On a CPU, by the fastest library and in tiles that stay in the cache, which beats one large product."""
    for hidden, weight in heads:
        for rows in hidden.split(len(hidden) if ON_GPU else 1024):
            for tokens in weight.split(len(weight) if ON_GPU else 2**20 // len(rows) // 96 * 96):
                linear(rows, tokens)


def full_logprobs(hidden, weight):
    return (hidden @ weight.T).log_softmax(-1, dtype=torch.float32)


def time_scan(time_kernel, name, way, heads, ours, full_logits, **peers):
    ways = {"ours": ours, "full logits": full_logits, **peers}
    if way != "ours":
        assert_agree(ours(), ways[way]())
    rows, weights = len(heads[0][0]), [weight for _, weight in heads]
    work = {"operations": 2 * rows * sum(w.numel() for w in weights), "moved": sum(w.nbytes for w in weights)}
    time_kernel(
        f"{name}, {rows} rows", ways[way], floor=partial(bare_matmuls, *heads) if way == "ours" else None, **work
    )


@sizes
@pytest.mark.parametrize("way", WAYS)
def test_token_logprobs(time_kernel, weight, ids, rows, way):
    head = noise(rows, SHAPE.width), weight
    ours, full = partial(token_logprobs, *head, ids), lambda: full_logprobs(*head)[:, ids]
    time_scan(time_kernel, "token_logprobs", way, [head], ours, full)


@sizes
@pytest.mark.parametrize("way", [*WAYS, *(pytest.param(way, marks=gpu_only) for way in ("cut-cross-entropy", "Liger"))])
@torch.no_grad()
def test_label_logprobs(time_kernel, weight, rows, way):
    head, labels = (noise(rows, SHAPE.width), weight), torch.randint(len(weight), (rows,), device=DEVICE)
    loss = None if way in WAYS else loss_of(way)
    ours, full = partial(label_logprobs, *head, labels), lambda: full_logprobs(*head).gather(1, labels[:, None])[:, 0]
    peers = {way: lambda: -loss(*head, labels)} if loss else {}
    time_scan(time_kernel, "label_logprobs", way, [head], ours, full, **peers)


@sizes
@pytest.mark.parametrize("way", WAYS)
def test_token_entropy(time_kernel, weight, rows, way):
    def full():
        table = full_logprobs(*head)
        return -table.exp().mul_(table).sum(1)

    head = noise(rows, SHAPE.width), weight
    time_scan(time_kernel, "token_entropy", way, [head], partial(token_entropy, *head), full)


@sizes
@pytest.mark.parametrize("way", WAYS)
def test_kl_divergence(time_kernel, weight, rows, way):
    def full():
        ours, theirs = full_logprobs(*p), full_logprobs(*q)
        return -theirs.sub_(ours).mul_(ours.exp_()).sum(1)

    p, q = (noise(rows, SHAPE.width), weight), (noise(rows, SHAPE.width), weight.flip(0))
    time_scan(time_kernel, "kl_divergence", way, [p, q], partial(kl_divergence, *p, *q), full)
