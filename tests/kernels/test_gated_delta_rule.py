import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from mmlu_fast.kernels import delta_rule_chunks
from mmlu_fast.kernels.backends import DTYPES, NATIVE_DTYPES
from mmlu_fast.kernels.gated_delta_rule import ROOT_SLOT, StateSlots, gated_delta_rule, state_size
from tests.kernels.cases import device_for, needs_triton, noise

# Rows 0-2 are shared. 3-4 follow them and fork again, into 5-6 and 7; 8-9 follow row 2; 10-11 are another root.
BRANCHES = [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 7], [0, 1, 2, 8, 9], [10, 11]]
POSITIONS = np.array([0, 1, 2, 3, 4, 5, 6, 5, 3, 4, 0, 1])
SUBTREE_END = np.array([10, 10, 10, 8, 8, 7, 7, 8, 10, 10, 12, 12])
SLOTS = StateSlots.of(POSITIONS, SUBTREE_END, np.isin(np.arange(12), [2, 4]), 0)


def part_of(slots, rows):
    return StateSlots(slots.loads[rows], slots.stores[rows])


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
        given = inputs[rows], filters, log_decay[rows], beta[rows], part_of(SLOTS, rows), states
        return gated_delta_rule(*given, key_heads=key_heads, key_size=key_size, backend=backend)

    found = torch.cat([pack(slice(cut)), pack(slice(cut, None))])
    for rows in BRANCHES:
        own = inputs[rows].float(), filters.float(), log_decay[rows], beta[rows]
        torch.testing.assert_close(found[rows], by_transformers(*own, key_heads, key_size).to(dtype))


def random_tree(seed, branches):
    """Slots for branches that each fork from the one before, at any depth, or are a new root."""
    rng, positions = np.random.default_rng(seed), []
    for length in rng.choice([1, 2, 7, 19, 32, 33, 70], branches):
        depth = rng.integers(positions[-1] + 1) if positions and rng.random() > 0.1 else 0
        positions += range(depth, depth + length)
    positions = np.array(positions)
    after = np.r_[positions, -1]
    ends = np.array([row + 1 + np.argmax(after[row + 1 :] <= depth) for row, depth in enumerate(positions)])
    forks = np.array([(positions[row:end] == positions[row] + 1).sum() > 1 for row, end in enumerate(ends)])
    return StateSlots.of(positions, ends, forks, 0)


def over_two_packs(backend, slots, dtype, sizes, taps=4, change=lambda inputs, log_decay: None):
    """Outputs and final states. Decay is slow and keys are alike, so that early tokens matter."""
    key_heads, heads, key_size, value_size = sizes
    tokens, channels = len(slots.loads), 2 * key_heads * key_size + heads * value_size
    inputs, filters = (noise(tokens, channels) + 1).bfloat16().to(dtype), noise(channels, taps) / 2
    log_decay, beta = -noise(tokens, heads).sigmoid() / 20, (2 * noise(tokens, heads, seed=1)).sigmoid()
    change(inputs, log_decay)
    device, outputs = device_for(backend), []
    states = torch.zeros(slots.needed + 1, heads, state_size(key_size, value_size, taps), device=device)
    for rows in (slice(tokens // 3), slice(tokens // 3, None)):
        given = (x.to(device) for x in (inputs[rows], filters, log_decay[rows], beta[rows]))
        how = {"key_heads": key_heads, "key_size": key_size, "backend": backend}
        outputs.append(gated_delta_rule(*given, part_of(slots, rows), states, **how))
    return torch.cat(outputs).cpu(), states.cpu()


@needs_triton
@pytest.mark.parametrize(
    ("dtype", "sizes", "taps"),
    [
        (torch.float32, (1, 2, 7, 21), 4),
        (torch.float32, (2, 2, 16, 5), 1),
        (torch.bfloat16, (1, 1, 128, 128), 4),
        (torch.float16, (1, 1, 24, 80), 2),
    ],
    ids=str,
)
def test_chunks_in_lanes_are_the_recurrence(monkeypatch, dtype, sizes, taps):
    monkeypatch.setattr(delta_rule_chunks, "LEAST_LANE_TOKENS", 24)
    slots = random_tree(taps, branches=5)
    exact = over_two_packs("native", slots, torch.float32, sizes, taps)
    unit = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    for found, expected in zip(over_two_packs("triton", slots, dtype, sizes, taps), exact, strict=True):
        assert (found - expected).norm() <= unit * expected.norm()
        assert (found - expected).abs().max() <= 3 * unit * expected.abs().max()


@needs_triton
def test_packs_shorter_than_the_convolution_need_only_the_roots_slot_cleared():
    """A slot's last inputs then come from other slots, which the same pack overwrites."""
    inputs, filters, gates = noise(12, 40), noise(40, 4), noise(12, 4).sigmoid()

    def in_packs(backend, size):
        device, outputs = device_for(backend), []
        states = torch.full((SLOTS.needed, 4, state_size(4, 6, 4)), torch.nan, device=device)
        states[ROOT_SLOT] = 0
        for rows in (slice(first, first + size) for first in range(0, 12, size)):
            given = (x.to(device) for x in (inputs[rows], filters, -gates[rows], gates[rows]))
            how = {"key_heads": 2, "key_size": 4, "backend": backend}
            outputs.append(gated_delta_rule(*given, part_of(SLOTS, rows), states, **how))
        return torch.cat(outputs).cpu(), states.cpu()

    for backend in ("triton", "native"):
        torch.testing.assert_close(in_packs(backend, 2), in_packs("torch", 12))


@pytest.mark.parametrize("seed", range(20))
def test_each_lane_holds_the_ancestors_of_its_segments(seed):
    """Every state stands for the list of tokens that made it."""
    slots = part_of(random_tree(seed, branches=20), slice(seed * 3, None))

    def run(segments):
        states, by_token = {slot: (-1 - slot,) for slot in range(slots.needed)}, {}
        for start, end, load, store in segments:
            for token in range(start, end):
                by_token[token] = states[0] = (*states[load if token == start else 0], token)
            states[store] = states[0]
        return by_token, states

    tokens = range(len(slots.loads))
    expected, final = run((t, t + 1, slots.loads[t], slots.stores[t]) for t in tokens)
    plan = slots.plan(chunk_tokens=32, lanes=4, taps=4, device=torch.device("cpu"))
    lanes = [run(lane.tolist()) for lane in plan.segments.tensor_split(plan.lane_starts[1:-1].tolist())]
    assert len(lanes) > 1 and all(found.items() <= expected.items() for found, _ in lanes)
    assert {token for found, _ in lanes for token in found} == set(tokens) and lanes[-1][1] == final
    assert [token for start, end in plan.chunks.tolist() for token in range(start, end)] == list(tokens)


@needs_triton
def test_a_nan_stays_in_its_branch_and_total_decay_is_no_nan():
    def spoil(inputs, log_decay):
        inputs[5] = torch.nan
        log_decay[1] = -torch.inf

    found, expected = (
        over_two_packs(b, SLOTS, torch.float32, (1, 2, 8, 8), change=spoil)[0] for b in ("triton", "torch")
    )
    assert found.isnan().any(2).any(1).nonzero().flatten().tolist() == [5, 6]
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("interpret", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.filterwarnings("error::mmlu_fast.MMLUFastWarning")
def test_it_passes_its_first_use_check_and_then_never_waits(simulate, dtype, interpret):
    gpu = simulate(interpret=interpret)
    inputs, gates = noise(12, 384, dtype=dtype).cuda(), noise(12, 1).sigmoid().cuda()
    states = torch.zeros(SLOTS.needed, 1, state_size(128, 128, 4), device="cuda")
    for _ in range(2):
        gpu.waits.clear()
        slots = part_of(SLOTS, slice(None))
        gated_delta_rule(inputs, inputs[:4].T, -gates, gates, slots, states, key_heads=1, key_size=128)
    assert not gpu.waits and gpu.launches["_delta_recurrence_kernel"] == 3


@pytest.mark.parametrize(
    ("channels", "slots", "message"), [(9, 4, "9 channels do not hold"), (8, 3, "at least 4 slots")]
)
def test_bad_arguments(channels, slots, message):
    given = noise(12, channels), noise(channels, 4), noise(12, 2), noise(12, 2), SLOTS
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(*given, torch.zeros(slots, 2, state_size(2, 2, 4)), key_heads=1, key_size=2)
