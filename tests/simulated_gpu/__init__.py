"""A simulated CUDA device, on which the CUDA branches run where there is no GPU.

Tensors stay plain CPU tensors, whose storage is marked with the device that it is taken to be on. Work is done
at once, while a record of what a real device would only have queued shows what could have gone wrong there.
It has one device, no clock and none of CUDA's own kernels, so it says nothing of speed or of cuBLAS's rounding.
"""

import contextlib
import os
import threading
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.simulated_gpu.allocator import Allocator
from tests.simulated_gpu.launches import launching
from tests.simulated_gpu.streams import Event, Stream, Timeline
from tests.simulated_gpu.tensors import Operations, Placement, apparent_device

NAME = "simulated GPU"
RUNNING = []  # the simulations that are under way


class SimulatedGPU:
    def __init__(self, capability, memory, interpret, arithmetic):
        self.capability, self.interpret, self.arithmetic = capability, interpret, arithmetic
        self.timeline, self.allocator = Timeline(), Allocator(memory)
        self.bus_bytes = Counter()  # "to device" and "to host"
        # If set, it is called for each operation or kernel with its name, its tensors, how many launches it takes,
        # and its memory traffic outside matmuls in bytes.
        self.on_launch = None

    @property
    def races(self):
        return sorted(self.timeline.races)

    @property
    def waits(self):
        """How often the host has had to wait for the device, by place."""
        return self.timeline.waits

    @property
    def launches(self):
        return self.timeline.launches


@contextlib.contextmanager
def simulated_gpu(capability=(9, 0), memory=80 * 2**30, interpret=False, arithmetic=contextlib.nullcontext):
    """Simulate a card with this compute capability and so many bytes of memory.

    Triton kernels run in the interpreter if `interpret`; otherwise much quicker CPU code stands in for them.
    `arithmetic` makes a dispatch mode under which the CPU does all the device's work, for taking short cuts.
    """
    os.environ["TRITON_INTERPRET"] = "1"
    # These look at torch.cuda as they are imported, and keep what they find.
    import torch._dynamo
    import transformers.modeling_utils  # noqa: F401

    from mmlu_fast.kernels import dispatch, tuning

    gpu, run = SimulatedGPU(capability, memory, interpret, arithmetic), threading.Thread.run

    def run_with_modes(thread):  # torch keeps modes for each thread
        with arithmetic(), Placement(gpu), Operations(gpu):
            run(thread)

    def backward_with_modes(*args, run_backward=torch.autograd._engine_run_backward, **kwargs):
        with Placement(gpu):  # it has stepped aside to handle the call of `backward` itself
            return run_backward(*args, **kwargs)

    def forget():
        tuning.generation.cache_clear()
        tuning.tiles.cache_clear()
        dispatch.forget_checks()

    attributes = {
        "device": property(apparent_device),
        "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
    }
    with contextlib.ExitStack() as stack:
        stack.callback(forget)
        stack.enter_context(patch.multiple(torch.Tensor, **attributes))
        stack.enter_context(patch.multiple(torch.cuda, **_cuda_functions(gpu)))
        stack.enter_context(patch.multiple(torch.accelerator, **_accelerator_functions()))
        stack.enter_context(patch.object(threading.Thread, "run", run_with_modes))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward_with_modes))
        stack.enter_context(launching(gpu))
        stack.enter_context(arithmetic())
        stack.enter_context(Placement(gpu))
        stack.enter_context(Operations(gpu))
        RUNNING.append(gpu)
        stack.callback(RUNNING.remove, gpu)
        forget()
        yield gpu


def _accelerator_functions():
    """accelerate asks through these."""
    same = ("is_available", "device_count", "empty_cache", "memory_allocated", "memory_reserved", "synchronize")
    names = dict(zip(same, same, strict=True)) | {
        "current_device_index": "current_device",
        "get_memory_info": "mem_get_info",
    }
    functions = {name: getattr(torch.cuda, own) for name, own in names.items()}
    return functions | {"current_accelerator": lambda *_, **__: torch.device("cuda")}


def _cuda_functions(gpu):
    timeline, allocator, (major, minor) = gpu.timeline, gpu.allocator, gpu.capability
    card = SimpleNamespace(name=NAME, major=major, minor=minor, total_memory=allocator.total, multi_processor_count=132)
    vars(card).update(memory_clock_rate=2_619_000, memory_bus_width=5120)  # transformers reads these
    constants = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("init", "set_device", "manual_seed_all", "set_rng_state")),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_device_capability": gpu.capability,
        "get_device_name": NAME,
        "get_device_properties": card,
    }
    return {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
        "Stream": type("Stream", (Stream,), {"__init__": lambda self, *_, **__: Stream.__init__(self, timeline)}),
        "Event": type("Event", (Event,), {"__init__": lambda self, **_: Event.__init__(self, timeline)}),
        "stream": timeline.on_stream,
        "current_stream": lambda *_: timeline.current,
        "synchronize": lambda *_: timeline.wait_for_all(),
        "empty_cache": allocator.release,
        "mem_get_info": lambda *_: (allocator.total - allocator.reserved, allocator.total),
        "memory_allocated": lambda *_: allocator.allocated,
        "memory_reserved": lambda *_: allocator.reserved,
        "max_memory_allocated": lambda *_: allocator.peak_allocated,
        "max_memory_reserved": lambda *_: allocator.peak_reserved,
        "reset_peak_memory_stats": lambda *_: allocator.reset_peaks(),
        "get_per_process_memory_fraction": lambda *_: allocator.fraction,
        "set_per_process_memory_fraction": lambda fraction, *_: setattr(allocator, "fraction", fraction),
    }
