"""Right-padded batches of similar length, for the paths that cannot use the tree."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmlu_fast.engine.head import Head, Taken
from mmlu_fast.engine.requests import Requests
from mmlu_fast.kernels.backends import upload


def by_length(
    lengths: np.ndarray, most_tokens: int, *, most_rows: int = 64, exact_past: int | None = None
) -> Iterator[np.ndarray]:
    """Positions in `lengths`, shortest first. Sequences longer than `exact_past` are never padded."""
    order = lengths.argsort(kind="stable")
    ascending, first = lengths[order].tolist(), 0
    for i, length in enumerate(ascending):
        exact = exact_past is not None and length > exact_past
        similar = length <= (ascending[first] if exact else 1.2 * ascending[first] + 2)
        if i > first and not (similar and (i - first + 1) * length <= most_tokens and i - first < most_rows):
            yield order[first:i]
            first = i
    if ascending:
        yield order[first:]


def padded(sequences: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens and their attention mask. Padding repeats a sequence's last token, which is sure to be valid."""
    lengths = np.array([len(sequence) for sequence in sequences])
    tokens = np.stack([np.pad(sequence, (0, lengths.max() - len(sequence)), "edge") for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    return upload(tokens.astype(np.int64), device), upload(mask.astype(np.int64), device)


def take_batch(head: Head, forward: Callable[[], Any], requests: Requests, sequences: np.ndarray) -> Taken:
    """`forward` runs the ends of these sequences as one right-padded batch."""
    reads = requests.reads(sequences)
    lengths = requests.offsets[sequences + 1] - requests.offsets[sequences]
    counts = requests.first_read[sequences + 1] - requests.first_read[sequences]
    rows = np.repeat(np.arange(len(sequences)), counts)
    # Counted from the right, since a cached prefix is missing on the left, or an adapter adds tokens there.
    columns = reads - (requests.first_read[sequences + 1] + lengths.max() - lengths)[rows]
    return reads, head.take(forward, lambda states: states[upload(rows, states.device), upload(columns, states.device)])


def most_rows(head: Head, requests: Requests) -> int:
    return int(np.clip(head.most_reads // requests.read_counts.max(), 1, 64))
