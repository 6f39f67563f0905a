"""The five heads' cases. A backward pass goes from the sum of the results to `hidden` and `weight`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.benchmark.speed_ups.case import Call, Case, Peer, Setting
from mmlu_fast.kernels.choice_softmax import choice_softmax
from mmlu_fast.kernels.divergence import kl_divergence, token_entropy
from mmlu_fast.kernels.label_logprobs import label_logprobs
from mmlu_fast.kernels.scan import NATIVE_BLOCK_TOKENS, tile_matmuls
from mmlu_fast.kernels.token_logprobs import token_logprobs
from mmlu_fast.kernels.tuning import before_ampere

_CHOICES = 4
# Of the peer that goes through the rows in chunks. With fewer, adding up the weight's gradient would take most time.
_CHUNK_ROWS = {"cuda": 2048, "cpu": 512}
# The rows and logits of a tile of the bare matmuls. A CPU's stays in the cache, which beats one large matmul.
_TILE_ROWS = {"cuda": 16384, "cpu": 1024}
_TILE_LOGITS = {"cuda": 2**26, "cpu": 2**20}


class _Inputs(NamedTuple):
    hidden: Tensor  # [rows, hidden size]
    weight: Tensor  # [vocabulary, hidden size]
    choice_ids: Tensor  # [choices]
    labels: Tensor  # [rows]
    teacher_hidden: Any  # these two are None but for a KL
    teacher_weight: Any

    def rows(self, rows: slice) -> "_Inputs":
        teacher_hidden = None if self.teacher_hidden is None else self.teacher_hidden[rows]
        return self._replace(hidden=self.hidden[rows], labels=self.labels[rows], teacher_hidden=teacher_hidden)


_Head = Callable[[_Inputs], Tensor]


def _log_softmax(hidden: Tensor, weight: Tensor) -> Tensor:
    return (hidden @ weight.T).log_softmax(-1, dtype=torch.float32)


def _full_choices(x: _Inputs) -> Tensor:
    return (x.hidden @ x.weight.T)[:, x.choice_ids].softmax(-1, dtype=torch.float32)


def _gathered_choices(x: _Inputs) -> Tensor:
    return (x.hidden @ x.weight[x.choice_ids].T).softmax(-1, dtype=torch.float32)


def _full_tokens(x: _Inputs) -> Tensor:
    return _log_softmax(x.hidden, x.weight)[:, x.choice_ids]


def _full_labels(x: _Inputs) -> Tensor:
    return -F.cross_entropy((x.hidden @ x.weight.T).float(), x.labels, reduction="none")


def _full_entropy(x: _Inputs) -> Tensor:
    log_p = _log_softmax(x.hidden, x.weight)
    return -(log_p.exp() * log_p).sum(1)


def _full_kl(x: _Inputs) -> Tensor:
    log_p, log_q = _log_softmax(x.teacher_hidden, x.teacher_weight), _log_softmax(x.hidden, x.weight)
    return (log_p.exp() * (log_p - log_q)).sum(1)


_ON_FULL_LOGITS: dict[str, _Head] = {
    "choice_softmax": _full_choices,
    "token_logprobs": _full_tokens,
    "label_logprobs": _full_labels,
    "token_entropy": _full_entropy,
    "kl_divergence": _full_kl,
}
HEADS = tuple(_ON_FULL_LOGITS)


def _ours(kernel: str, backend: Any, x: _Inputs) -> Tensor:
    match kernel:
        case "choice_softmax":
            return choice_softmax(x.hidden, x.weight, x.choice_ids, backend=backend)
        case "token_logprobs":
            return token_logprobs(x.hidden, x.weight, x.choice_ids, backend=backend)
        case "label_logprobs":
            return label_logprobs(x.hidden, x.weight, x.labels, backend=backend)
        case "token_entropy":
            return token_entropy(x.hidden, x.weight, backend=backend)
    return kl_divergence(x.teacher_hidden, x.teacher_weight, x.hidden, x.weight, backend=backend)


def head_bytes(setting: Setting, rows: int) -> int:
    """What the largest case holds: a KL's two heads, our gradients and a peer's."""
    sizes = setting.sizes
    return 4 * (rows + sizes.vocabulary) * sizes.hidden_size * setting.dtype.itemsize


def head_case(kernel: str, setting: Setting, *, rows: int, backward: bool) -> Case:
    inputs = _inputs(setting, rows, with_teacher=kernel == "kl_divergence")
    inputs.hidden.requires_grad_(backward)
    inputs.weight.requires_grad_(backward)
    heads = 2 if kernel == "kl_divergence" else 1
    if kernel == "choice_softmax":
        tokens, weights_read = _CHOICES, _CHOICES * setting.sizes.hidden_size * setting.dtype.itemsize
    else:
        tokens, weights_read = setting.sizes.vocabulary, inputs.weight.nbytes
    gradient_bytes = inputs.hidden.nbytes + inputs.weight.nbytes if backward else 0
    return Case(
        kernel=kernel,
        rows=rows,
        backward=backward,
        ours=partial(_call, partial(_ours, kernel, "auto"), inputs),
        peers=_peers(kernel, setting, inputs),
        operations=2 * tokens * inputs.hidden.numel() * (heads + (2 if backward else 0)),
        moved_bytes=heads * (inputs.hidden.nbytes + weights_read) + gradient_bytes,
        bare_matmuls=None if kernel == "choice_softmax" else partial(_bare_matmuls, inputs),
    )


def _inputs(setting: Setting, rows: int, *, with_teacher: bool) -> _Inputs:
    """The rows go from flat distributions to peaked ones, so that agreeing on their results shows something."""
    hidden_size, vocabulary = setting.sizes.hidden_size, setting.sizes.vocabulary
    torch.manual_seed(0)
    logit_spread = torch.linspace(0.5, 3, rows, device=setting.device)[:, None]

    def hidden() -> Tensor:
        return setting.noise(rows, hidden_size).mul_(logit_spread)

    def weight() -> Tensor:
        return setting.noise(vocabulary, hidden_size).mul_(hidden_size**-0.5)

    return _Inputs(
        hidden=hidden(),
        weight=weight(),
        choice_ids=torch.arange(_CHOICES, device=setting.device) * vocabulary // _CHOICES,
        labels=torch.randint(vocabulary, (rows,), device=setting.device),
        teacher_hidden=hidden() if with_teacher else None,
        teacher_weight=weight() if with_teacher else None,
    )


def _peers(kernel: str, setting: Setting, inputs: _Inputs) -> list[Peer]:
    on_full_logits, rows, backward = _ON_FULL_LOGITS[kernel], len(inputs.hidden), inputs.hidden.requires_grad
    # The most float32 [rows, vocabulary] tensors that are alive at once.
    tables = (6 if kernel == "kl_divergence" else 3) + (3 if backward else 0)
    row_bytes = tables * 4 * setting.sizes.vocabulary

    def calling(head: _Head) -> Callable[[], Call]:
        return lambda: partial(_call, head, inputs)

    peers = [Peer("full logits", calling(on_full_logits), work_bytes=rows * row_bytes)]
    if kernel == "choice_softmax":
        peers.append(Peer("gathered rows", calling(_gathered_choices)))
    else:
        if rows > (chunk_rows := _CHUNK_ROWS[_kind(setting.device)]):
            in_chunks = partial(_call_in_chunks, on_full_logits, inputs, chunk_rows)
            chunk_bytes = chunk_rows * row_bytes + (inputs.weight.nbytes if backward else 0)
            peers.append(Peer("row chunks", lambda: in_chunks, work_bytes=chunk_bytes))
        peers.append(Peer("vocabulary tiles", calling(partial(_ours, kernel, _pytorch_backend(setting)))))
    if setting.compile:
        compiled = _compiled(_gathered_choices if kernel == "choice_softmax" else on_full_logits)
        logit_bytes = 0 if kernel == "choice_softmax" else rows * row_bytes // 2
        peers.append(Peer("torch.compile", calling(compiled), work_bytes=logit_bytes, may_fail=True))
    if kernel == "label_logprobs":
        # Told that the loss is a sum, these can make the gradients in their forward pass, which saves a matmul.
        reduction = "sum" if backward else "none"
        sum_bytes = 4 * inputs.weight.numel() if backward else 0
        for name, loss in _fused_losses(setting.device).items():
            peers.append(Peer(name, calling(partial(loss, reduction)), work_bytes=sum_bytes, may_fail=True))
    return peers


def _kind(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "cpu"


def _pytorch_backend(setting: Setting) -> str:
    """Our fastest back end that is made of PyTorch's operators alone."""
    if setting.device.type != "cuda" or setting.dtype == torch.float32:
        return "torch"
    return "torch" if setting.dtype == torch.bfloat16 and before_ampere(setting.device) else "cublas"


def _compiled(head: _Head) -> _Head:
    torch.compiler.reset()  # or the cases would use up the limit on recompiling, and then run eagerly
    return torch.compile(head, fullgraph=True, dynamic=False)


def _fused_losses(device: torch.device) -> dict[str, Callable[[str, _Inputs], Tensor]]:
    """The fused cross-entropies that are installed."""
    losses: dict[str, Callable[[str, _Inputs], Tensor]] = {}
    if hasattr(F, "linear_cross_entropy"):
        losses["F.linear_cross_entropy"] = _with_torch_loss
    if device.type == "cuda" and find_spec("liger_kernel"):
        losses |= {"Liger": _with_liger, "Liger, per token": _with_liger_per_token}
    if device.type == "cuda" and find_spec("cut_cross_entropy"):
        losses["cut-cross-entropy"] = _with_cut_cross_entropy
    return losses


def _with_torch_loss(reduction: str, x: _Inputs) -> Tensor:
    chunked = torch.nn.LinearCrossEntropyOptions()
    return -F.linear_cross_entropy(x.hidden, x.weight, x.labels, reduction=reduction, options=chunked)


def _with_liger(reduction: str, x: _Inputs) -> Tensor:
    loss = import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss(reduction=reduction)
    return -loss(x.weight, x.hidden, x.labels)


def _with_liger_per_token(reduction: str, x: _Inputs) -> Tensor:
    """On Hopper and Blackwell cards, this is its CuTe kernel."""
    function = import_module("liger_kernel.ops").LigerFusedLinearScaledCrossEntropyFunction
    return -function.apply(x.hidden, x.weight, x.labels)


def _with_cut_cross_entropy(reduction: str, x: _Inputs) -> Tensor:
    return -import_module("cut_cross_entropy").linear_cross_entropy(x.hidden, x.weight, x.labels, reduction=reduction)


def _loss(terms: Tensor) -> Tensor:
    """Of several choices only the first counts, since probabilities that sum to 1 have no gradient."""
    return (terms[:, 0] if terms.ndim == 2 else terms).sum()


def _call(head: _Head, inputs: _Inputs) -> list[Tensor]:
    terms = head(inputs)
    if not inputs.hidden.requires_grad:
        return [terms]
    loss = _loss(terms)
    return [loss.detach(), *torch.autograd.grad(loss, [inputs.hidden, inputs.weight])]


def _call_in_chunks(head: _Head, inputs: _Inputs, chunk_rows: int) -> list[Tensor]:
    """Each chunk has its backward pass at once, so no logits are kept and none is computed twice."""
    chunks = [inputs.rows(slice(start, start + chunk_rows)) for start in range(0, len(inputs.hidden), chunk_rows)]
    if not inputs.hidden.requires_grad:
        return [torch.cat([head(chunk) for chunk in chunks])]
    loss, grad_hidden, grad_weight = _call(head, chunks[0])
    grads_hidden = [grad_hidden]
    for chunk in chunks[1:]:
        chunk_loss, grad_hidden, chunk_grad_weight = _call(head, chunk)
        loss += chunk_loss
        grads_hidden.append(grad_hidden)
        grad_weight += chunk_grad_weight
        del chunk_grad_weight
    return [loss, torch.cat(grads_hidden), grad_weight]


@torch.no_grad()
def _bare_matmuls(inputs: _Inputs) -> None:
    """One for each head's logits. A backward pass makes those again, and one for each of the two gradients."""
    kind, backward = _kind(inputs.hidden.device), inputs.hidden.requires_grad
    heads = [(inputs.hidden, inputs.weight)]
    if inputs.teacher_hidden is not None:
        heads.append((inputs.teacher_hidden, inputs.teacher_weight))
    tile_rows = min(_TILE_ROWS[kind], len(inputs.hidden))
    token_step = 256 if kind == "cuda" else NATIVE_BLOCK_TOKENS
    tile_tokens = _TILE_LOGITS[kind] // tile_rows // token_step * token_step
    matmul = partial(tile_matmuls, "native") if kind == "cpu" else F.linear  # a CPU's logits are float32

    def transposed(matrix: Tensor) -> Tensor:
        """On a CPU it only has the right shape, so that the fastest library takes it in the layout that it likes."""
        return matrix.view(matrix.shape[::-1]) if kind == "cpu" else matrix.T

    for hidden, weight in heads:
        for rows, tokens in product(hidden.split(tile_rows), weight.split(tile_tokens)):
            logits = matmul(rows, tokens)
            if backward:
                logits = matmul(rows, tokens)
            if backward and hidden is inputs.hidden:
                matmul(logits, transposed(tokens.to(logits.dtype)))
                matmul(transposed(logits), transposed(rows.to(logits.dtype)))
