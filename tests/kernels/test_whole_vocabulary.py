"""label_logprobs, token_entropy and kl_divergence, against float64 on whole logits."""

import pytest
import torch

from mmlu_fast import MMLUFastWarning, kl_divergence, label_logprobs, token_entropy
from mmlu_fast.kernels import dispatch, scan
from mmlu_fast.kernels.divergence import scan_divergence
from mmlu_fast.kernels.head import Head
from tests.kernels.cases import backends, dtypes, exact_logits, needs_triton, noise

shapes = pytest.mark.parametrize(("rows", "width", "vocabulary"), [((1,), 1, 2), ((2, 9), 70, 333), ((70,), 32, 1100)])


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(scan, "_PARTIAL_BYTES", 4000)
    monkeypatch.setattr(scan, "_TILE_LOGITS", 4000)


def head(rows, width, vocabulary, seed=0, **how):
    return noise(*rows, width, seed=seed, **how), noise(vocabulary, width, seed=seed + 1, **how) * 2 * width**-0.5


def exact_kl(p, q):
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    return torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(-1)


def assert_close(found, expected):
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=1e-5)


@backends
@dtypes
@shapes
def test_labels_and_entropy(backend, dtype, rows, width, vocabulary):
    hidden, weight = head(rows, width, vocabulary, dtype=dtype, backend=backend)
    labels = torch.randint(vocabulary, rows, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    labels[..., 1::3] = -100
    for transform in ({}, {"bias": noise(vocabulary, dtype=dtype, backend=backend), "scale": 2.5, "softcap": 6.0}):
        table = exact_logits(hidden, weight, **transform).log_softmax(-1)
        expected = -torch.nn.functional.nll_loss(table.flatten(0, -2), labels.flatten(), reduction="none").view(rows)
        assert_close(label_logprobs(hidden, weight, labels, backend=backend, **transform), expected)
        assert_close(token_entropy(hidden, weight, backend=backend, **transform), -(table.exp() * table).sum(-1))


@backends
@dtypes
@shapes
def test_kl_between_unlike_heads(backend, dtype, rows, width, vocabulary):
    p, q = head(rows, width, vocabulary, dtype=dtype, backend=backend), head(rows, 48, vocabulary, 5, backend=backend)
    assert_close(kl_divergence(*p, *q, backend=backend), exact_kl(exact_logits(*p), exact_logits(*q)))
    bias = noise(vocabulary, backend=backend)
    found = kl_divergence(*p, *q, bias=(None, bias), scale=(2.0, 0.5), softcap=7.0, backend=backend)
    assert_close(found, exact_kl(exact_logits(*p, None, 2.0, 7.0), exact_logits(*q, bias, 0.5, 7.0)))


@backends
@pytest.mark.parametrize("offsets", [(0.0, 0.0), (-120.0, -120.0), (300.0, -50.0)])
def test_a_small_kl_keeps_its_digits(backend, offsets):
    """GPT-2's logits are about -100, where float32 rounds a log-sum-exp by a tenth of such a KL."""
    hidden, weight = head((6,), 32, 6000, backend=backend)
    nudged = weight + 0.0025 * noise(6000, 32, seed=9, backend=backend)
    biases = tuple(torch.full_like(weight[:, 0], offset) for offset in offsets)
    expected = exact_kl(exact_logits(hidden, weight), exact_logits(hidden, nudged))
    assert 5e-5 < expected.mean() < 2e-4
    found = kl_divergence(hidden, weight, hidden, nudged, bias=biases, backend=backend)
    torch.testing.assert_close(found.double(), expected, rtol=0.01, atol=0)
    assert not kl_divergence(hidden, weight, hidden, weight, backend=backend).any()


@backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_masked_tokens_and_nan(backend):
    p, q = head((3,), 16, 3000, backend=backend), head((3,), 16, 3000, 5, backend=backend)
    mask = torch.zeros_like(p[1][:, 0])
    mask[:1600] = -torch.inf
    for biases in ((mask, None), (mask, mask), (None, mask)):
        expected = exact_kl(exact_logits(*p, biases[0]), exact_logits(*q, biases[1]))
        assert_close(kl_divergence(*p, *q, bias=biases, backend=backend), expected)
    assert_close(token_entropy(*p, bias=mask, backend=backend), token_entropy(p[0], p[1][1600:]).double())
    p[0][1, 2] = torch.nan
    for found in (
        token_entropy(*p, backend=backend),
        kl_divergence(*p, *q, backend=backend),
        kl_divergence(*q, *p, backend=backend),
        label_logprobs(*p, [1, 2, 3], backend=backend),
    ):
        assert found.isnan().tolist() == [False, True, False]
    assert label_logprobs(*p, [1, 0, 3], ignore_index=0, backend=backend)[1] == 0


@backends
def test_slices_join_and_name_the_top_tokens(backend):
    heads = [Head(*head((5,), 16, 900, seed, backend=backend), None, 1.0, None) for seed in (0, 5)]
    parts = [
        scan_divergence(*(h.tokens(slice(i, i + 500)) for h in heads), argmax=True, backend=backend)[1]
        for i in (0, 500)
    ]
    whole = scan.Sums.cat([parts[0], parts[1]._replace(top_id=parts[1].top_id + 500)], 2).joined()
    logits = [exact_logits(*own[:2]) for own in heads]
    assert_close(scan.value_of(whole), exact_kl(*logits))
    assert whole.top_id[..., 0].tolist() == [own.argmax(1).tolist() for own in logits]


@backends
def test_no_rows(backend):
    hidden, weight = head((2, 0), 8, 20, backend=backend)
    labels = torch.zeros(2, 0, dtype=torch.int64)
    assert label_logprobs(hidden, weight, labels, backend=backend).shape == (2, 0)
    assert kl_divergence(hidden, weight, hidden, weight, backend=backend).shape == (2, 0)


def test_ignored_rows_are_not_multiplied(monkeypatch):
    rows, own = [], scan.tile_matmuls
    monkeypatch.setattr(scan, "tile_matmuls", lambda *args: rows.append(len(args[1])) or own(*args))
    label_logprobs(*head((300,), 8, 50), [-100, -100, 7] * 100, backend="native")
    assert rows == [100]


@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_tritons_blocks_of_ignored_rows_stop_at_once():
    own = Head(*head((512,), 16, 50, backend="triton"), None, 1.0, None)
    wanted = torch.arange(512, device=own.hidden.device) % 8 == 0
    scanned = scan.scan_with_triton([own], False, False, wanted=wanted).sum_exp[0].sum(1) > 0
    assert scanned[wanted].all() and scanned.sum() == scan.tile_for([own]).rows


@pytest.mark.parametrize(
    "call",
    [token_entropy, lambda *p: kl_divergence(*p, p[0] * 2, p[1]), lambda *p: label_logprobs(*p, [1, 2, 3])],
)
def test_a_wrong_back_end_is_passed_over(monkeypatch, call):
    p, own = head((3,), 8, 50), scan._sum_natively
    expected = call(*p)
    monkeypatch.setattr(dispatch, "_faults", {})
    monkeypatch.setattr(
        scan, "_sum_natively", lambda tiles, products, *rest: own(tiles, [1.1 * x for x in products], *rest)
    )
    with pytest.warns(MMLUFastWarning, match="native back end is off by"):
        torch.testing.assert_close(call(*p), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h, w: label_logprobs(h, w, [0, -1, 2]), "label -1 is outside .* ignore_index=-100"),
        (lambda h, w: label_logprobs(h, w, [0, 5, 2]), "label 5 is outside"),
        (lambda h, w: label_logprobs(h, w, [[0, 1, 2]]), r"labels must have shape \[3\]"),
        (lambda h, w: label_logprobs(h, w, [0.0, 1.0, 2.0]), "integer dtype"),
        (lambda h, w: kl_divergence(h, w, h, w[:4]), "vocabulary of 5, but weight_q has one of 4"),
        (lambda h, w: kl_divergence(h, w, h[:2], w), r"rows \[3\], but hidden_q has \[2\]"),
        (lambda h, w: kl_divergence(h, w, h, w[:, :4]), "weight_q must have shape"),
        (lambda h, w: kl_divergence(h, w, h, w, scale=(1, 2, 3)), "scale must be one value"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*head((3,), 8, 5))
