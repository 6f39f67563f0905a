"""The library's front door."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import torch

from mmlu_fast.data import DataOptions
from mmlu_fast.engine import EngineOptions
from mmlu_fast.errors import UsageError
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.reference import Reference
from mmlu_fast.evaluation.run import run_task
from mmlu_fast.evaluation.scorers import open_scorer
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.prompts.protocols import ProtocolSource
from mmlu_fast.result import Result
from mmlu_fast.scorers.local import LocalScorer


def evaluate(
    model: Any,
    tokenizer: Any = None,
    *,
    data: Any = "cais/mmlu",
    split: str = "test",
    subjects: str | Sequence[str] | None = None,
    shots: int | None = None,
    limit: int | None = None,
    subset: float | None = None,
    seed: int = 0,
    protocol: ProtocolSource = "lm-eval",
    system_prompt: str | None = None,
    max_new_tokens: int | None = None,
    chat: bool | Literal["as-is"] = False,
    chat_template_args: Mapping[str, Any] | None = None,
    max_length: int | None = None,
    logprobs: bool = True,
    permute: bool = False,
    reference: Any = None,
    name: str | None = None,
    device: str | int | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    download: bool = True,
    auto_tokenizer: bool = False,
    max_memory: int | str | None = None,
    max_host_memory: int | str | None = None,
    path: str = "auto",
    pack_tokens: int | None = None,
    trust_hooks: bool = False,
    distributed: bool | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **data_options: Unpack[DataOptions],
) -> Result:
    """Score a loaded model, which is left as it was, or a hub name, a folder, a GGUF file, a URL or a Server.

    Args:
        tokenizer: a tokenizer or its name; by default the model's own.
        data: a hub data set, a folder, an archive, a file, a Dataset, a list of dicts, or "sample".
        subjects: names of subjects or categories; by default all.
        shots: how many; by default 5, or 0 where the protocol or the data has none.
        limit: only the first so many questions of each subject.
        subset: a number or a fraction of the questions, drawn from each subject in proportion by `seed`.
        protocol: "lm-eval", "original", "continuation", "unifiedqa", "cot", or the path of a protocol's file.
        system_prompt: text that comes before the header, in place of the protocol's own.
        max_new_tokens: the most that are generated for an answer.
        chat: put the prompt through the tokenizer's chat template, given `chat_template_args`. Unless the answer
            is generated, thinking is turned off. "as-is" leaves the template's output alone, as lm-eval does.
        max_length: the most tokens in a prompt, in place of the protocol's limit.
        logprobs: False reads only the choices' rows of the head, and gives no `.logprobs`.
        permute: also score every rotation of each question's choices.
        reference: another model, in any form that `model` takes; each question gets its KL from that one.
        name: what results and reports call the model.
        device, dtype, revision, trust_remote_code: for a model given by name.
        download: False reads a hub model's weights as they are needed, and keeps none on disk.
        auto_tokenizer: load the tokenizer as AutoTokenizer and lm-eval do, even where its tokenizer.json differs.
        max_memory: bytes or "8GiB": all that may be held on the device. Weights that do not fit are streamed.
        max_host_memory: bounds the states that wait between streamed layers.
        path: the fastest of "fused", "tree", "cached" and "plain" that may be taken.
        pack_tokens: how many tokens go through a layer together.
        trust_hooks: the model's hooks and patches treat every token alike, so it may take a fast path.
        distributed: by default ranks share the work under torchrun; False runs it all in this process.
        output: a folder where the result is saved, and from which an unfinished run resumes.
        data_options: see docs/data.md.
    """
    started = time.perf_counter()
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise UsageError(f"name must be some text, not {name!r}")
    options = TaskOptions(
        data=data,
        split=split,
        subjects=subjects,
        shots=shots,
        limit=limit,
        protocol=protocol,
        chat=chat,
        chat_template_args=chat_template_args,
        max_length=max_length,
        logprobs=logprobs,
        permute=permute,
        system_prompt=system_prompt,
        max_new_tokens=max_new_tokens,
        subset=subset,
        seed=seed,
        data_options=data_options,
    )
    with Ranks(distributed) as ranks:
        questions = options.load()
        loading = {"tokenizer": tokenizer, "revision": revision}
        loading |= {"trust_remote_code": trust_remote_code, "download": download, "auto_tokenizer": auto_tokenizer}
        how = EngineOptions(
            device=device,
            dtype=dtype,
            max_memory=max_memory,
            max_host_memory=max_host_memory,
            path=path,
            pack_tokens=pack_tokens,
            trust_hooks=trust_hooks,
        )
        scorer = open_scorer(model, loading, how, reference)
        task, base = Task(options, questions, scorer, has_reference=reference is not None), None
        if reference is not None:
            assert isinstance(scorer, LocalScorer)
            base = Reference(reference, scorer, how, loading, output)
            base.require_comparable([scorer], task)
            base.expect([task])
        result = run_task(
            task, scorer, ranks, output=output, progress=progress, started=started, reference=base, name=name
        )
        if base and ranks.rank == 0:
            base.discard_journals()
        return result
