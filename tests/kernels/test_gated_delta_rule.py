import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from mmlu_fast.kernels.backends import NATIVE_DTYPES
from mmlu_fast.kernels.gated_delta_rule import StateSlots, gated_delta_rule, state_size
from tests.kernels.cases import noise

# Rows 0-2 are shared. 3-4 follow them and fork again, into 5-6 and 7; 8-9 follow row 2; 10-11 are another root.
BRANCHES = [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 7], [0, 1, 2, 8, 9], [10, 11]]
POSITIONS = np.array([0, 1, 2, 3, 4, 5, 6, 5, 3, 4, 0, 1])
SUBTREE_END = np.array([10, 10, 10, 8, 8, 7, 7, 8, 10, 10, 12, 12])
SLOTS = StateSlots.of(POSITIONS, SUBTREE_END, np.isin(np.arange(12), [2, 4]), 0)


def by_transformers(inputs, filters, log_decay, beta, key_heads, key_size):
    """One plain sequence."""
    heads, taps = beta.shape[1], filters.shape[1]
    mixed = F.silu(F.conv1d(F.pad(inputs.T, (taps - 1, 0)), filters[:, None], groups=len(filters))).T
    query, key, value = mixed.tensor_split([key_heads * key_size, 2 * key_heads * key_size], 1)
    query, key = (x.unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, 1) for x in (query, key))
    batch = (x[None] for x in (query, key, value.unflatten(1, (heads, -1)), log_decay, beta))
    return torch_chunk_gated_delta_rule(*batch, use_qk_l2norm_in_kernel=True)[0][0]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("dtype", NATIVE_DTYPES, ids=str)
@pytest.mark.parametrize(("key_heads", "heads", "key_size", "value_size"), [(2, 4, 7, 21), (1, 1, 128, 128)])
@pytest.mark.parametrize("cut", [4, 7, 12])
def test_each_branch_is_its_own_sequence(backend, dtype, key_heads, heads, key_size, value_size, cut):
    channels = 2 * key_heads * key_size + heads * value_size
    inputs, filters = noise(12, channels, dtype=dtype), noise(channels, 4, dtype=dtype)
    log_decay, beta = -noise(12, heads).sigmoid(), noise(12, heads, seed=1).sigmoid()
    states = torch.zeros(SLOTS.needed, heads, state_size(key_size, value_size, 4))

    def pack(rows):
        given = inputs[rows], filters, log_decay[rows], beta[rows], StateSlots(*(x[rows] for x in SLOTS)), states
        return gated_delta_rule(*given, key_heads=key_heads, key_size=key_size, backend=backend)

    found = torch.cat([pack(slice(cut)), pack(slice(cut, None))])
    for rows in BRANCHES:
        own = inputs[rows].float(), filters.float(), log_decay[rows], beta[rows]
        torch.testing.assert_close(found[rows], by_transformers(*own, key_heads, key_size).to(dtype))


@pytest.mark.parametrize(
    ("channels", "slots", "message"), [(9, 4, "9 channels do not hold"), (8, 3, "at least 4 slots")]
)
def test_bad_arguments(channels, slots, message):
    given = noise(12, channels), noise(channels, 4), noise(12, 2), noise(12, 2), SLOTS
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(*given, torch.zeros(slots, 2, state_size(2, 2, 4)), key_heads=1, key_size=2)
