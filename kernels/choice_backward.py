"""The backward pass of `choice_softmax`. Like the forward pass, it reads only the choices' rows of the weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmlu_fast.kernels.gradient_matmul import add_matmul
from mmlu_fast.kernels.head import UPCAST_ELEMENTS, Head, blocks, gather_tokens, through_chosen_logits
from mmlu_fast.kernels.head_backward import Gradients


def choice_gradients(head: Head, ids: Tensor, probs: Tensor, grad_probs: Tensor, needed: list[bool]) -> Gradients:
    """The gradients of hidden, weight and bias, where they are `needed`.

    Args:
        ids: [choices] or [rows, choices].
        probs: [rows, choices], the forward pass's result.
        grad_probs: [rows, choices], its gradient.
    """
    needs_hidden, needs_weight, needs_bias = needed
    grad_probs = grad_probs.masked_fill(ids == -1, 0)  # the log of an absent choice's 0 sends a NaN back
    grad_logits = probs * (grad_probs - (probs * grad_probs).sum(1, keepdim=True))
    grad_matmul = through_chosen_logits(head, ids, grad_logits)
    present_ids, shared = ids.clamp(min=0), ids.ndim == 1  # an absent choice adds its gradient of 0 to the first token

    grad_hidden = grad_weight = grad_bias = None
    if needs_hidden:
        grad_hidden = _hidden_gradient(head, ids, grad_matmul)
    if needs_weight:
        grad_weight = (_shared_weight_gradient if shared else _weight_gradient)(head, present_ids, grad_matmul)
    if needs_bias and head.bias is not None:
        terms = grad_matmul.sum(0) if shared else grad_matmul.flatten()
        grad_bias = terms.new_zeros(len(head.bias)).index_add_(0, present_ids.flatten(), terms).to(head.bias.dtype)
    return Gradients(grad_hidden, grad_weight, grad_bias)


def _hidden_gradient(head: Head, ids: Tensor, grad_matmul: Tensor) -> Tensor:
    def chosen_weights(ids: Tensor) -> Tensor:
        return gather_tokens(head.weight, ids).masked_fill_(ids[..., None] == -1, 0)

    grad = head.hidden.new_empty(head.hidden.shape)
    if ids.ndim == 2:
        for rows in blocks(len(grad), UPCAST_ELEMENTS // (head.hidden_size * ids.shape[1])):
            grad[rows] = chosen_weights(ids[rows]).mul_(grad_matmul[rows, :, None]).sum(1)
    elif head.fits_cublas or grad.dtype == torch.float32:
        add_matmul(grad, grad_matmul.to(grad.dtype), chosen_weights(ids), overwrite=True)
    else:
        chosen = chosen_weights(ids)
        for rows in blocks(len(grad), UPCAST_ELEMENTS // head.hidden_size):
            grad[rows] = grad_matmul[rows] @ chosen
    return grad


def _shared_weight_gradient(head: Head, ids: Tensor, grad_matmul: Tensor) -> Tensor:
    # A token that is listed twice gets the sum of its columns at its first place, so that it is rounded once.
    first_place = (ids[:, None] == ids).byte().argmax(1)
    merged = torch.zeros_like(grad_matmul).index_add_(1, first_place, grad_matmul)
    sums = grad_matmul.new_zeros((len(ids), head.hidden_size))
    if head.fits_cublas:
        add_matmul(sums, merged.to(head.hidden.dtype).T, head.hidden)
    else:
        for rows in blocks(len(head.hidden), UPCAST_ELEMENTS // head.hidden_size):
            add_matmul(sums, merged[rows].T, head.hidden[rows])
    return head.weight.new_zeros(head.weight.shape).index_add_(0, ids, sums.to(head.weight.dtype))


def _weight_gradient(head: Head, ids: Tensor, grad_matmul: Tensor) -> Tensor:
    """Each token's gradient is a weighted sum of the rows that chose it: an embedding bag, with a bag a token."""
    (rows, choices), vocabulary = ids.shape, len(head.weight)
    if rows == 0:
        return head.weight.new_zeros(head.weight.shape)
    sorted_ids, order = ids.flatten().sort(stable=True)
    bag_starts = torch.searchsorted(sorted_ids, torch.arange(vocabulary, device=ids.device))
    bag_rows, bag_weights = order // choices, grad_matmul.flatten()[order]
    grad = head.weight.new_empty(head.weight.shape)
    for columns in blocks(head.hidden_size, 2 * UPCAST_ELEMENTS // (vocabulary + rows)):
        hidden = head.hidden[:, columns].detach().float().contiguous()
        grad[:, columns] = F.embedding_bag(bag_rows, hidden, bag_starts, mode="sum", per_sample_weights=bag_weights)
    return grad
