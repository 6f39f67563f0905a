"""The heads' gradients, against autograd on whole logits in float64."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from mmlu_fast import MMLUFastWarning, choice_softmax, kl_divergence, label_logprobs, token_entropy, token_logprobs
from mmlu_fast.kernels import head_backward, logit_gradients
from mmlu_fast.kernels.backends import native
from mmlu_fast.kernels.token_logprobs import scan_vocabulary
from tests.kernels.cases import backends, device_for, noise, pick
from tests.simulated_gpu import launches


class Fused:
    """Each loss's terms by our kernels. p and q are dictionaries of a head's arguments."""

    def __init__(self, backend="auto"):
        self.how = {"backend": backend}

    def choices(self, p, q, ids):
        return choice_softmax(choice_ids=ids, **p, **self.how)

    def shared_choices(self, p, q, ids):
        return self.choices(p, q, ids[0])

    def tokens(self, p, q, ids):
        return token_logprobs(token_ids=ids, **p, **self.how).nan_to_num(neginf=0.0)

    def shared_tokens_and_lse(self, p, q, ids):
        scan = scan_vocabulary(token_ids=ids[0], **p, **self.how)
        return scan.logprobs.nan_to_num(neginf=0.0) + scan.lse[:, None]

    def labels(self, p, q, ids):
        return label_logprobs(labels=ids[:, 1], ignore_index=-1, **p, **self.how)

    def labels_and_entropy(self, p, q, ids):
        return torch.stack(label_logprobs(labels=ids[:, 1], ignore_index=-1, return_entropy=True, **p, **self.how), 1)

    def entropy(self, p, q, ids):
        return token_entropy(**p, **self.how)

    def kl(self, p, q, ids):
        pairs = {name: (p[name], q[name]) for name in ("bias", "scale", "softcap")}
        return kl_divergence(p["hidden"], p["weight"], q["hidden"], q["weight"], **pairs, **self.how)


class Plain(Fused):
    """The same on whole logits. In 16 bits they are made in that dtype and then upcast, as transformers does."""

    def logits(self, head):
        logits = F.linear(head["hidden"], head["weight"], head["bias"])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * head["scale"]
        return logits if head["softcap"] is None else head["softcap"] * torch.tanh(logits / head["softcap"])

    def choices(self, p, q, ids):
        return pick(self.logits(p), ids).softmax(1)

    def tokens(self, p, q, ids):
        return pick(self.logits(p).log_softmax(1), ids).nan_to_num(neginf=0.0)

    def shared_tokens_and_lse(self, p, q, ids):
        return self.tokens(p, q, ids[0]) + self.logits(p).logsumexp(1, keepdim=True)

    def labels(self, p, q, ids):
        return self.tokens(p, q, ids[:, 1:2])[:, 0]

    def labels_and_entropy(self, p, q, ids):
        return torch.stack([self.labels(p, q, ids), self.entropy(p, q, ids) * (ids[:, 1] >= 0)], 1)

    def entropy(self, p, q, ids):
        log_p = self.logits(p).log_softmax(1)
        return -(log_p.exp() * log_p).sum(1)

    def kl(self, p, q, ids):
        log_p, log_q = self.logits(p).log_softmax(1), self.logits(q).log_softmax(1)
        return (log_p.exp() * (log_p - log_q)).sum(1)


LOSSES = [name for name in vars(Fused) if not name.startswith("_")]
each_loss = pytest.mark.parametrize("loss", LOSSES)
TRAINED = ("hidden", "weight", "bias")


def case(rows=21, size=24, vocabulary=333, dtype=torch.float32, transformed=True, device="cpu"):
    """Two heads, and ids with an absent choice in every third row, a repeat, and the first and last tokens."""

    def head(size, seed, scale):
        return {
            "hidden": noise(rows, size, seed=seed).to(device, dtype),
            "weight": (noise(vocabulary, size, seed=seed + 1) * 3 * size**-0.5).to(device, dtype),
            "bias": noise(vocabulary, seed=seed + 2).to(device, dtype) if transformed else None,
            "scale": scale if transformed else 1.0,
            "softcap": 9.0 if transformed else None,
        }

    ids = torch.randint(vocabulary, (rows, 5), generator=torch.Generator().manual_seed(0))
    ids[::3, 1], ids[:, 2], ids[:1, 3], ids[:1, 4] = -1, ids[:, 0], 0, vocabulary - 1
    return head(size, 0, 1.5), head(size + 16, 10, 0.7), ids.to(device)


def gradients(way, loss, p, q, ids, trained=TRAINED, dtype=None):
    """The terms, and the gradients of their randomly weighted sum by name: p's, and for a KL q's too."""
    heads, leaves = [dict(p), dict(q)], {}
    for side, head in zip("pq", heads, strict=True):
        for name in TRAINED:
            if head[name] is not None:
                head[name] = head[name].detach().to(dtype or head[name].dtype)
                if (side == "p" or loss == "kl") and (name in trained or f"{name}_{side}" in trained):
                    leaves[f"{name}_{side}"] = head[name].requires_grad_()
    terms = getattr(way, loss)(*heads, ids)
    found = torch.autograd.grad(terms, list(leaves.values()), noise(*terms.shape, seed=7).to(terms))
    assert [grad.dtype for grad in found] == [leaf.dtype for leaf in leaves.values()]
    return {"terms": terms.detach(), **dict(zip(leaves, found, strict=True))}


def assert_exact(way, loss, *inputs, trained=TRAINED):
    """To float32's error, or to the rounding of a 16-bit result."""
    expected = gradients(Plain(), loss, *inputs, trained, torch.float64)
    for name, found in gradients(way, loss, *inputs, trained).items():
        rtol = max(torch.finfo(found.dtype).eps / 2, 1e-5)
        torch.testing.assert_close(found.double(), expected[name], atol=3e-5, rtol=rtol, msg=lambda m, n=name: n + m)


def assert_no_worse(ours, pytorch, exact):
    """On tensor cores we round a logit's gradient and then the sum, as PyTorch does, but not the logit itself.

    Where a label's own term is nearly all of a gradient, the two errors are therefore alike, and chance decides the
    last percent.
    """
    for name, expected in exact.items():
        assert (ours[name].cpu() - expected).norm() <= 1.02 * (pytorch[name] - expected).norm(), name


@pytest.fixture
def small_tiles(monkeypatch):
    """Several blocks of rows and tiles of tokens, and sums that borrow the weight's gradient."""
    monkeypatch.setattr(head_backward, "_TILE_BYTES", {"cpu": 2**16, "cuda": 2**16})
    monkeypatch.setattr(head_backward, "_MOST_BLOCK_ROWS", {"cpu": 128, "cuda": 128})
    monkeypatch.setattr(head_backward, "_SUM_BYTES", 4000)


@backends
@each_loss
def test_matches_float64(backend, loss):
    for transformed in (True, False):
        assert_exact(Fused(backend), loss, *case(vocabulary=133, transformed=transformed, device=device_for(backend)))


@each_loss
@pytest.mark.parametrize(
    ("hidden_dtype", "weight_dtype"),
    [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.float16)],
    ids=str,
)
def test_many_tiles_round_each_gradient_once(small_tiles, loss, hidden_dtype, weight_dtype):
    p, q, ids = case(rows=210, vocabulary=1301)
    for head in (p, q):
        head.update(hidden=head["hidden"].to(hidden_dtype), weight=head["weight"].to(weight_dtype))
    assert_exact(Fused("native"), loss, p, q, ids)


@each_loss
@pytest.mark.parametrize(
    ("dtype", "capability", "rows"),
    [(torch.bfloat16, (9, 0), 100), (torch.float16, (9, 0), 210), (torch.float16, (7, 5), 210)],
    ids=["bfloat16", "float16 in blocks", "T4"],
)
@pytest.mark.filterwarnings("error::mmlu_fast.MMLUFastWarning")
def test_in_16_bits_on_a_gpu_the_error_is_no_more_than_pytorchs(simulate, small_tiles, loss, dtype, capability, rows):
    inputs = case(rows=rows, size=32, vocabulary=1301, dtype=dtype)
    exact, pytorch = (gradients(Plain(), loss, *inputs, dtype=each) for each in (torch.float64, dtype))
    gpu = simulate(capability=capability)
    ours = gradients(Fused(), loss, *case(rows=rows, size=32, vocabulary=1301, dtype=dtype, device="cuda"))
    assert_no_worse(ours, pytorch, exact)
    assert bool(gpu.launches["_logit_gradients_kernel"]) == (capability >= (8, 0) and "choices" not in loss)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "dtype"), [("labels_and_entropy", torch.bfloat16), ("kl", torch.float16)])
@pytest.mark.filterwarnings("error::mmlu_fast.MMLUFastWarning")
def test_the_triton_kernel_in_16_bits_at_ragged_shapes(simulate, small_tiles, loss, dtype):
    sizes = {"rows": 200, "size": 48, "vocabulary": 301, "dtype": dtype}
    exact, pytorch = (gradients(Plain(), loss, *case(**sizes), dtype=each) for each in (torch.float64, dtype))
    simulate(interpret=True)
    ours = gradients(Fused("triton"), loss, *case(**sizes, device="cuda"))
    assert_no_worse(ours, pytorch, exact)


@pytest.mark.parametrize(
    ("loss", "trained", "matmuls"),
    [
        ("tokens", ["hidden"], 1),
        ("tokens", ["weight"], 1),
        ("tokens", ["bias"], 0),
        ("kl", ["hidden_q", "weight_q"], 2),
        ("kl", ["hidden_p", "bias_q"], 1),
        ("shared_choices", ["bias"], 0),
    ],
)
def test_only_the_gradients_that_are_asked_for_are_computed(monkeypatch, loss, trained, matmuls):
    calls, add_matmul = [], head_backward.add_matmul
    for module in ("head_backward", "choice_backward"):
        monkeypatch.setattr(
            f"mmlu_fast.kernels.{module}.add_matmul", lambda *args, **how: calls.append(add_matmul(*args, **how))
        )
    assert_exact(Fused(), loss, *case(), trained=trained)
    assert len(calls) == matmuls


@pytest.mark.parametrize(("loss", "dtype"), [("labels", torch.float32), ("kl", torch.bfloat16)])
def test_the_gradients_matmuls_by_the_native_library(small_tiles, monkeypatch, loss, dtype):
    """The last block of rows and the last tile are ragged, and a wrong back end would be a warning."""
    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", "native")
    monkeypatch.setattr(head_backward, "_MOST_BLOCK_ROWS", {"cpu": 256})
    calls, transpose = [], native.transpose
    monkeypatch.setattr(native, "transpose", lambda **args: calls.append(transpose(**args)))
    with warnings.catch_warnings(action="error", category=MMLUFastWarning):
        assert_exact(Fused("native"), loss, *case(rows=403, size=107, vocabulary=259, dtype=dtype))
    assert len(calls) >= 12


@pytest.mark.parametrize(
    ("loss", "rows", "dtype"),
    [("labels", 5632, torch.bfloat16), ("kl", 5632, torch.float16)],
    ids=str,
)
def test_the_work_space_is_at_most_64_mib(simulate, monkeypatch, loss, rows, dtype):
    """At a real size, where float32 logits would take 516 MiB. The arithmetic is left out."""
    simulate()
    monkeypatch.setattr(launches, "_stand_in", lambda name, args: [])
    monkeypatch.setattr(head_backward, "add_matmul", lambda *args, **how: None)
    hidden, weight = (torch.empty(size, 2048, dtype=dtype, device="cuda", requires_grad=True) for size in (rows, 24000))
    head = {"hidden": hidden, "weight": weight, "bias": None, "scale": 1.0, "softcap": None}
    teacher = head | {"hidden": hidden.detach(), "weight": weight.detach()}
    ids = torch.arange(-1, 2 * rows - 1, device="cuda").view(2, rows).T.flip(1)  # the first label is ignored
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    getattr(Fused("triton"), loss)(*((teacher, head) if loss == "kl" else (head, None)), ids).sum().backward()
    assert 0 < torch.cuda.max_memory_allocated() - before - hidden.nbytes - weight.nbytes <= 64 * 2**20


@pytest.mark.parametrize("capturing", [False, True])
def test_ignored_rows_may_hold_anything(simulate, monkeypatch, capturing):
    expected, gpu = gradients(Fused(), "labels_and_entropy", *case()), simulate()
    p, q, ids = case(device="cuda")
    p["hidden"][::3] = torch.nan
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    leaves = [p[name].requires_grad_() for name in TRAINED]
    upstream = noise(21, 2, seed=7).cuda()
    gpu.waits.clear()
    found = torch.autograd.grad(Fused().labels_and_entropy(p, q, ids), leaves, upstream)
    assert not (capturing and gpu.waits)
    monkeypatch.undo()
    for name, grad in zip(TRAINED, found, strict=True):
        torch.testing.assert_close(grad.cpu(), expected[f"{name}_p"], atol=3e-5, rtol=1e-5)


def test_ignored_rows_are_not_multiplied(monkeypatch):
    rows, tile_matmuls = [], logit_gradients.tile_matmuls
    monkeypatch.setattr(logit_gradients, "tile_matmuls", lambda *args: rows.append(len(args[1])) or tile_matmuls(*args))
    gradients(Fused("native"), "labels", *case())
    assert rows == [14]
    p, q, ids = case()
    assert not any(grad.any() for grad in gradients(Fused(), "labels", p, q, torch.full_like(ids, -1)).values())


@backends
@pytest.mark.parametrize("loss", ["labels_and_entropy", "kl"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_masked_tokens_have_no_gradient_and_a_nan_is_passed_on(backend, loss):
    p, q, ids = case(vocabulary=180, transformed=False, device=device_for(backend))
    ids = ids % 100
    sliced = [head | {"weight": head["weight"][:100]} for head in (p, q)]
    expected = gradients(Plain(), loss, *sliced, ids, dtype=torch.float64)
    for head in (p, q):
        head["bias"] = torch.zeros_like(head["weight"][:, 0])
        head["bias"][100:] = -torch.inf
    found = gradients(Fused(backend), loss, p, q, ids)
    torch.testing.assert_close(found["hidden_p"].double(), expected["hidden_p"], atol=3e-5, rtol=1e-5)
    assert not found["weight_p"][100:].any() and found["bias_p"].isfinite().all()
    p["hidden"][1, 2] = torch.nan  # a loss scaler has to see it
    assert gradients(Fused(backend), loss, p, q, ids)["hidden_p"].isnan().any(1).nonzero().tolist() == [[1]]


def test_a_small_kl_between_large_logits_keeps_its_gradient():
    p, _, ids = case(rows=6, vocabulary=3000, transformed=False)
    p["bias"] = torch.full((3000,), -120.0)
    q = p | {"weight": p["weight"] + 0.0025 * noise(3000, 24, seed=9)}
    found, exact = gradients(Fused(), "kl", p, q, ids), gradients(Plain(), "kl", p, q, ids, dtype=torch.float64)
    for name in ("hidden_p", "hidden_q", "weight_q"):
        assert (found[name] - exact[name]).norm() < 2e-3 * exact[name].norm()


@each_loss
def test_autocast_changes_nothing(loss):
    expected = gradients(Fused(), loss, *case())
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(gradients(Fused(), loss, *case()), expected, rtol=0, atol=0)


class Compiled:
    def __init__(self, loss, **how):
        torch.compiler.reset()
        setattr(self, loss, torch.compile(getattr(Fused(), loss), fullgraph=True, **how))


@each_loss
def test_compiled_in_one_graph(loss):
    found = gradients(Compiled(loss, backend="aot_eager"), loss, *case())
    torch.testing.assert_close(found, gradients(Fused(), loss, *case()))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["choices", "labels_and_entropy", "kl"])
def test_inductor_with_lengths_that_vary(loss):
    compiled = Compiled(loss, dynamic=True)
    for rows in (21, 8):
        torch.testing.assert_close(gradients(compiled, loss, *case(rows)), gradients(Fused(), loss, *case(rows)))


def test_results_may_be_changed_in_place_and_used_twice():
    p, _, ids = case(transformed=False)
    hidden, labels = p["hidden"].requires_grad_().view(3, 7, -1), ids[:, 0].view(3, 7)
    logprobs, entropy = label_logprobs(hidden, p["weight"], labels, return_entropy=True)
    entropy.zero_()
    loss = logprobs.mul_(-2).mean()
    expected = torch.autograd.grad(2 * F.cross_entropy((hidden @ p["weight"].T).mT, labels), hidden)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, hidden, retain_graph=True), expected)


@each_loss
def test_a_second_derivative_raises(loss):
    p, q, ids = case()
    hidden = p["hidden"].requires_grad_()
    (grad,) = torch.autograd.grad(getattr(Fused(), loss)(p, q, ids).sum(), hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="backward pass has no gradient"):
        (hidden.sum() + grad.square().sum()).backward()


def test_what_has_no_gradient_says_so():
    p, _, ids = case()
    p["hidden"].requires_grad_()
    with pytest.raises(RuntimeError, match="top_logit has no gradient"):
        scan_vocabulary(token_ids=ids, **p).top_logit.sum().backward()
    with pytest.raises(TypeError, match="scale must be a number"):
        token_entropy(**p | {"scale": torch.tensor(2.0, requires_grad=True)})


def test_a_wrong_gradient_kernel_is_passed_over(simulate, monkeypatch):
    expected, stand_in = gradients(Fused(), "labels", *case()), launches._stand_in

    def forgets_the_first_token(name, args):
        return stand_in(name, args | {"first_token": 0})

    simulate()
    monkeypatch.setattr(launches, "_stand_in", forgets_the_first_token)
    with pytest.warns(MMLUFastWarning, match="logit_gradients: its triton back end is off by"):
        found = gradients(Fused(), "labels", *case(device="cuda"))
    torch.testing.assert_close({name: grad.cpu() for name, grad in found.items()}, expected, atol=3e-5, rtol=1e-5)
