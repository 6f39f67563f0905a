import pytest

from bench.setting import ON_GPU, TINY
from mmlu_fast.benchmark.speed_ups.heads import HEADS

ROWS = [8] if TINY else [64, 1024, 16384] if ON_GPU else [64, 1024]
# The cross-entropy has the most peers, so it comes first in a run that may be cut short.
CASES = [(kernel, rows) for kernel in sorted(HEADS, key=lambda name: name != "label_logprobs") for rows in ROWS]
if not ON_GPU and not TINY:
    CASES.append(("label_logprobs", 2048))


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(("kernel", "rows"), CASES)
def test_head(beside_peers, kernel, rows, backward):
    """Compiling for a CPU is slow, so there only the largest case has that peer."""
    beside_peers(kernel, rows=rows, backward=backward, compile=ON_GPU or rows == 2048)
