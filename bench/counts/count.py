"""Count one case. The counts are of what the simulated device sees `evaluate` do."""

import random
import re
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from bench.counts.cases import CAPABILITIES, VOCABULARY
from bench.counts.sparse_weights import SkipZeroRows, sparse_model
from mmlu_fast import evaluate
from mmlu_fast.engine.paths.fallback import FallbackOrder
from mmlu_fast.errors import MMLUFastWarning
from tests.simulated_gpu import simulated_gpu
from tests.simulated_gpu.tensors import adopt, memory_of

PACK_TOKENS = 128
STREAMING_BUDGET = "8GiB"


@dataclass
class Pass:
    """One pack or batch going through one layer."""

    waits_before: int
    waits: int = 0
    launches: Counter = field(default_factory=Counter)
    traffic: Counter = field(default_factory=Counter)


class LayerCounter:
    """Sorts the device's work into passes. A pass lasts from the first use of a layer's weights until another's."""

    def __init__(self, gpu, model):
        self.gpu = gpu
        self.passes = defaultdict(list)  # by layer
        self._layer = None
        self._layer_of = {
            memory_of(parameter): int(found[1])
            for name, parameter in model.named_parameters()
            if (found := re.search(r"layers\.(\d+)\.", name))
        }

    def __call__(self, name, tensors, launches, traffic):
        layers = (self._layer_of.get(memory_of(tensor)) for tensor in tensors)
        layer = next((layer for layer in layers if layer is not None), self._layer)
        waits = self.gpu.waits.total()
        if self._layer is not None:
            current = self.passes[self._layer][-1]
            current.waits = waits - current.waits_before
        if layer != self._layer:
            self._layer = layer
            self.passes[layer].append(Pass(waits_before=waits))
        if layer is not None:
            self.passes[layer][-1].launches[name] += launches
            self.passes[layer][-1].traffic[name] += traffic


def workload():
    """A tokenizer with one token for each word, and four questions of 48 tokens that share one shot."""
    words = ["<pad>", "<s>", "</s>", "<unk>", *"ABCD"]
    words += [f"w{number}" for number in range(VOCABULARY - len(words))]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")
    unused = random.Random(0).sample(words[8:], k=len(words) - 8)

    def question(answer):
        text = " ".join(unused.pop() for _ in range(34))
        return {"subject": "anatomy", "question": text, "choices": [unused.pop() for _ in "ABCD"], "answer": answer}

    return tokenizer, {"data": list(map(question, "ABCD")), "shots_data": [question("A")], "shots": 1}


def count(case):
    """The case's path and counts, as they are recorded; and its launches and traffic by operation."""
    model = sparse_model(case.config())
    tokenizer, questions = workload()
    run = partial(evaluate, model, tokenizer, pack_tokens=PACK_TOKENS, progress=False, **questions)
    card = partial(simulated_gpu, capability=CAPABILITIES[case.card], arithmetic=SkipZeroRows)
    # The engine gathers scores by the clock, and counts must not depend on how fast this machine is.
    with patch("time.monotonic", lambda: 0.0), warnings.catch_warnings():
        warnings.simplefilter("ignore", MMLUFastWarning)  # of random weights; a slower path shows in the counts
        warnings.filterwarnings("error", "self-check|.*(doctor|please report)")
        streamed = {}
        if case.streamed:
            with card() as gpu:
                streamed = _count_streamed(gpu, model, run)
        with card() as gpu:
            resident, operations = _count_resident(gpu, model, run, case.counted_layers)
    return resident | streamed, operations


def _count_resident(gpu, model, run, counted_layers):
    for tensor in (*model.parameters(), *model.buffers()):
        adopt(gpu, tensor)
    path = run().stats.path  # the next run has no audit, and its self-check ends when its path is built
    counter, build = LayerCounter(gpu, model), FallbackOrder.build

    def build_then_count(*args, **kwargs):
        built = build(*args, **kwargs)
        gpu.bus_bytes.clear()
        gpu.on_launch = counter
        return built

    with patch.object(FallbackOrder, "build", build_then_count):
        stats = run(path="auto" if path in ("fused", "tree") else path).stats  # it would try the tree again

    launches, traffic, waits = Counter(), Counter(), 0
    for layer, share in counted_layers.items():
        passes = counter.passes[layer]
        waits += share * max(one.waits for one in passes)
        for name, number in max((one.launches for one in passes), key=Counter.total).items():
            launches[name] += share * number
        for one in passes:
            for name, size in one.traffic.items():
                traffic[name] += share * size / stats.computed_tokens
    counts = {
        "path": stats.path,
        "tokens": stats.computed_tokens,
        "launches": round(launches.total(), 2),
        "host_waits": round(waits, 2),
        "traffic_bytes": round(traffic.total()),
        "bus_bytes": round(gpu.bus_bytes.total() / stats.computed_tokens),
    }
    return counts, {name: (launches[name], size) for name, size in traffic.most_common()}


def _count_streamed(gpu, model, run):
    """A loaded model that is on the CPU is streamed to the device. The run includes its self-check."""
    stats = run(device="cuda", max_memory=STREAMING_BUDGET, max_host_memory="16GiB").stats
    assert stats.streamed
    layers = model.config.num_hidden_layers
    return {
        "streamed_to_device_bytes": gpu.bus_bytes["to device"],
        "streamed_weight_bytes": sum(p.nbytes for name, p in model.named_parameters() if "layers." in name),
        "streamed_to_host_bytes": round(gpu.bus_bytes["to host"] / layers / stats.computed_tokens),
    }
