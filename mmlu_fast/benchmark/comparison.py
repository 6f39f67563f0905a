"""The main comparison: one model, one set of questions, and each way of scoring them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from mmlu_fast.benchmark.limits import matmul_limit
from mmlu_fast.benchmark.measure import Measured, hardware, measure
from mmlu_fast.benchmark.operations import operations
from mmlu_fast.benchmark.peers import PeerPrompt, tokenised_task, with_lm_eval, with_prefix_cache
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.engine.runtime.devices import dtype_name
from mmlu_fast.engine.runtime.failures import is_out_of_memory
from mmlu_fast.engine.runtime.sizes import format_size
from mmlu_fast.errors import MMLUFastError, UsageError, warn
from mmlu_fast.evaluation.evaluate import evaluate
from mmlu_fast.terminal import printable, table


class PeersDisagree(MMLUFastError):
    """Two ways of scoring gave different numbers, so their times cannot be compared."""


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float  # for all the questions
    memory: int  # beside the weights
    measured_share: float = 1.0  # of the prompts' tokens; the time is scaled from that share
    difference: float = 0.0  # the largest, from our log-probabilities


@dataclass(frozen=True)
class SpeedComparison:
    model: str
    dtype: str
    data: str
    questions: int
    path: str
    prompt_tokens: int
    computed_tokens: int
    matmul_rate: float
    layer_operations: float  # the layers' matmuls over the tree
    attention_operations: float
    timings: list[Timing]  # ours first
    hardware: dict[str, Any]

    @property
    def floor(self) -> float:
        return self.layer_operations / self.matmul_rate

    @property
    def share_of_limit(self) -> float:
        return (self.layer_operations + self.attention_operations) / self.matmul_rate / self.timings[0].seconds

    def __str__(self) -> str:
        ours = self.timings[0].seconds
        rows = [["", "Seconds", "Times ours", "Memory beside weights", "Largest difference", "Measured on"]]
        rows += [
            [
                t.name,
                f"{t.seconds:.2f}",
                f"{t.seconds / ours:.2f}",
                format_size(t.memory),
                f"{t.difference:.1e}",
                f"{t.measured_share:.0%}",
            ]
            for t in self.timings
        ]
        lines = [
            f"{self.model} in {self.dtype}; {self.questions:,} questions of {self.data}",
            ", ".join(f"{name} {value}" for name, value in self.hardware.items()),
            f"{self.computed_tokens:,} tokens computed for {self.prompt_tokens:,} of prompts, on the {self.path} path",
            f"matmuls reach {self.matmul_rate / 1e9:,.0f} GFLOP/s, "
            f"so the layers' matmuls take at least {self.floor:.2f} s",
            f"ours is {ours / self.floor:.2f} times that floor, "
            f"and {self.share_of_limit:.0%} of that rate counting attention",
        ]
        return "\n".join(map(printable, lines)) + "\n\n" + table(rows)


def require_agreement(name: str, ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> float:
    """Return the largest difference between two sets of scores, or raise if they disagree.

    In float32 they must be within 1e-3. In 16 bits they must be far closer than one question's are to another's.
    """
    difference = (ours - theirs).abs()
    if dtype == torch.float32:
        agreed = difference.max() <= 1e-3
    else:
        agreed = difference.mean() <= 0.4 * (theirs - theirs.roll(1, 0)).abs().mean()
    if not agreed:
        raise PeersDisagree(f"{name} and mmlu_fast differ by up to {difference.max():.3g} in log-probability")
    return float(difference.max())


def compare_speed(
    model: Any,
    tokenizer: Any,
    data: Mapping[str, Any],
    *,
    name: str,
    data_name: str | None = None,
    lm_eval_every: int = 1,
    batch_sizes: Mapping[str, Sequence[int]] | None = None,
) -> SpeedComparison:
    """Time `evaluate` and each peer on the same questions, and check that their scores agree.

    Args:
        data: `evaluate`'s arguments for the questions.
        name, data_name: What the report calls the model and the questions.
        lm_eval_every: lm-eval scores one question in so many, and its time is scaled by tokens.
        batch_sizes: By peer, the batch sizes to try. The fastest counts.
    """
    parts = LanguageModel(model)
    if parts.encoder_decoder or parts.layers is None:
        raise UsageError("the benchmark is for decoders")
    device, on_gpu = parts.device, parts.device.type == "cuda"
    task, prompts, requests = tokenised_task(data, model, tokenizer)
    questions = task.data.questions
    prompt_lengths = requests.lengths[requests.first_sequence[:-1]]
    if len({len(question.choices) for question in questions}) > 1:
        raise UsageError("the benchmark needs the same number of choices in every question")

    run = partial(evaluate, model, tokenizer, progress=False, distributed=False)
    # A warm-up compiles the kernels and chooses the libraries. A CPU's is short, so its checks are in the timed run.
    run(**(data if on_gpu else {"data": "sample", "limit": 2}))
    rate = partial(matmul_limit, parts.embedding.weight.shape[1], device, parts.dtype)
    rates = [rate()]
    result, seconds, memory = measure(partial(run, **data), device)
    rates.append(rate())
    ours = torch.tensor([question.logprobs for question in result.questions])

    def peer(label: str, score: Callable[..., Tensor], every: int, sizes: Sequence[int]) -> Timing:
        sizes = (batch_sizes or {}).get(label, sizes)
        chosen = slice(min(every, len(prompts)) // 2, None, every) if every > 1 else slice(None)
        size, (theirs, seconds, memory) = _fastest(partial(score, model, tokenizer), prompts[chosen], sizes, device)
        share = float(prompt_lengths[chosen].sum() / prompt_lengths.sum())
        difference = require_agreement(label, ours[chosen], theirs, parts.dtype)
        return Timing(
            f"{label}, batch {size}",
            seconds=seconds / share,
            memory=memory,
            measured_share=share,
            difference=difference,
        )

    timings = [Timing("mmlu_fast", seconds=seconds, memory=memory)]
    if (
        result.stats.path == "fused"
        and not result.stats.shortened_prompts
        and parts.text_config.to_dict().get("final_logit_softcapping") is None
    ):
        timings.append(peer("prefix cache by hand", with_prefix_cache, every=1, sizes=(32, 64) if on_gpu else (8,)))
    if find_spec("lm_eval"):
        timings.append(peer("lm-eval", with_lm_eval, every=lm_eval_every, sizes=(4, 8, 16, 32) if on_gpu else (1, 4)))
    else:
        warn(
            'lm-eval is not installed, so it is left out. In your clone of mmlu_fast, run: pip install -e ".[lm-eval]"'
        )

    layer_operations, attention_operations = operations(parts, requests)
    return SpeedComparison(
        model=name,
        dtype=dtype_name(parts.dtype),
        data=data_name or task.data.name,
        questions=len(questions),
        path=result.stats.path,
        prompt_tokens=result.stats.prompt_tokens,
        computed_tokens=result.stats.computed_tokens,
        matmul_rate=max(rates) if device.type == "cpu" else sum(rates) / len(rates),
        layer_operations=layer_operations,
        attention_operations=attention_operations,
        timings=timings,
        hardware=hardware(device),
    )


def _fastest(
    score: Callable[..., Tensor], prompts: Sequence[PeerPrompt], sizes: Sequence[int], device: torch.device
) -> tuple[int, Measured[Tensor]]:
    score(prompts[:2], 1)
    runs = {}
    for size in sizes:
        try:
            runs[size] = measure(partial(score, prompts, size), device)
        except RuntimeError as error:
            if not (runs and is_out_of_memory(error)):
                raise
            break
    return min(runs.items(), key=lambda run: run[1].seconds)
