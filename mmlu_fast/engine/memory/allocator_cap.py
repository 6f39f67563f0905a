"""Holding torch's CUDA allocator to `max_memory`, so that a wrong estimate costs a halved pack, not a higher peak."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from mmlu_fast.engine.memory.plan import MemoryPlan


@dataclass(eq=False)
class _Claim:
    reserved: int  # by the whole process when the run began
    headroom: int  # what the run may add to that


@dataclass
class _DeviceCap:
    """The cap belongs to the process, so runs that overlap share it: it allows the headroom of them all."""

    original_fraction: float
    claims: list[_Claim] = field(default_factory=list)

    def apply(self, device: torch.device) -> None:
        fraction = self.original_fraction
        if self.claims:
            allowed = max(claim.reserved for claim in self.claims) + sum(claim.headroom for claim in self.claims)
            fraction = min(fraction, allowed / torch.cuda.mem_get_info(device)[1])
        torch.cuda.set_per_process_memory_fraction(fraction, device)


_caps: dict[torch.device, _DeviceCap] = {}
_lock = threading.Lock()


@contextmanager
def allocator_capped(plan: MemoryPlan) -> Iterator[None]:
    """The last run to end puts back the cap that the first one found."""
    device = plan.device
    if device.type != "cuda" or plan.headroom is None:
        yield
        return
    with _lock:
        torch.cuda.empty_cache()
        claim = _Claim(reserved=torch.cuda.memory_reserved(device), headroom=plan.headroom)
        cap = _caps.setdefault(device, _DeviceCap(torch.cuda.get_per_process_memory_fraction(device)))
        cap.claims.append(claim)
    try:
        with _lock:
            cap.apply(device)
        yield
    finally:
        with _lock:
            cap.claims.remove(claim)
            if not cap.claims:
                del _caps[device]
            cap.apply(device)
