"""What a run may use, and what a planner decides from that. Sizes are in bytes."""

from dataclasses import dataclass

import torch

TREE_PATHS = ("fused", "tree")
UNBATCHED = "unbatched"  # the last resort: `plain`, one prompt at a time, as the caller's own code would run the model

INDEX_BYTES = 64  # a token's ids and positions, which stay on the device while it waits in a wave
_PROMPTS_A_SEGMENT = 8  # at least, since each checkpoint segment computes its first prompt's prefix again


@dataclass(frozen=True, kw_only=True)
class Budget:
    device: torch.device
    max_memory: int | None = None
    max_host_memory: int | None = None
    pack_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    device: torch.device
    pack_tokens: int
    peak: int = 0  # estimated, on the device, weights included
    layer_parameters: int = 0  # which say what a token of a check costs
    splits_blocks: bool = False  # into sublayers
    headroom: int | None = None  # what the run may allocate, where there is a `max_memory` to keep to
    audit_length: int = 0  # of the longest prompt that the model's own forward has room for
    dequantise_bytes: int = 0  # work space
    stays_quantised: bool = False  # resident in its stored size
    packs_a_wave: int = 1  # of a resident model; they share one dequantising of each step

    # For streaming:
    wave_tokens: int = 0
    segment_tokens: int = 0  # of a checkpoint segment: a minute's work in one block
    brief_wave_tokens: int = 0  # where a wave cannot be saved before its end
    chunk_tokens: int = 0  # that wait for the experts together
    expert_group: int = 0  # how many experts are loaded together
    reads_ahead: bool = False  # the next step's weights
    experts_ahead: bool = False  # the next group
    keeps_weights: bool = False  # on the device, still quantised
    keeps_experts: bool = False  # one block's, in host memory, for its later chunks
    step_bytes: int = 0  # the room for a step's weights, which the embedding's rows and the head's slices also use
    copy_bytes: int = 0  # of one copy to the device
    host_expert_bytes: int = 0
    host_token_bytes: int = 0  # for each token that waits in a wave
    parked_pack_bytes: int = 0  # of a pack's hidden states in pinned memory, where all packs are of one size

    @property
    def streamed(self) -> bool:
        return self.wave_tokens > 0

    def segment_tokens_for(self, longest: int) -> int:
        return max(self.segment_tokens, _PROMPTS_A_SEGMENT * longest)

    def needs(self, tokens: int) -> tuple[int, int]:
        """The peak on the device and in host memory, if the largest wave has only so many tokens."""
        used = min(tokens, self.wave_tokens)
        unused = self.wave_tokens - used
        if self.device.type == "cpu":
            peak = self.peak - unused * (INDEX_BYTES + self.host_token_bytes)
            return peak, peak
        return self.peak - unused * INDEX_BYTES, self.host_expert_bytes + used * self.host_token_bytes
