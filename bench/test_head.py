import pytest

from bench.setting import ON_GPU, TINY
from mmlu_fast.benchmark.speed_ups.heads import HEADS


def row_counts(kernel):
    if TINY:
        return [8]
    if ON_GPU:
        return [64, 1024, 16384]
    return [64, 2048] if kernel == "label_logprobs" else [64, 512]


# The cross-entropy has the most peers, so it comes first in a run that may be cut short.
KERNELS = sorted(HEADS, key=lambda name: name != "label_logprobs")
CASES = [(kernel, rows) for kernel in KERNELS for rows in row_counts(kernel)]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(("kernel", "rows"), CASES)
def test_head(beside_peers, kernel, rows, backward):
    """Compiling for a CPU is slow, so there only the largest case has that peer."""
    beside_peers(kernel, rows=rows, backward=backward, compile=ON_GPU or rows == 2048)
