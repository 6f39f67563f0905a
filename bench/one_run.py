"""One evaluation of a checkpoint in a process of its own, so that its peak memory is its own.

python -m bench.one_run resident|streamed|offloaded|AirLLM FOLDER CAP, with `evaluate`'s data arguments as JSON on
standard input, which it reads once it has printed a first line. Loading is timed only for `streamed`.
"""

import json
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from bench.setting import DEVICE, DTYPE, ON_GPU
from mmlu_fast import evaluate
from mmlu_fast.benchmark.measure import measure
from mmlu_fast.benchmark.peers import tokenised_task, with_lm_eval
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.engine.runtime.sizes import parse_size

OFFLOADED_QUESTIONS = 32 if ON_GPU else 4


def offloaded(folder, cap, spill):
    """lm-eval on a model that accelerate offloads, in one batch."""
    limits = {0: parse_size(cap, "cap"), "cpu": "1000GiB"} if ON_GPU else {"cpu": parse_size(cap, "cap")}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=DTYPE, device_map="auto", max_memory=limits, offload_folder=spill, use_kernels=False
    )
    placed = type("Placed", (type(model),), {"device": DEVICE, "tie_weights": lambda self: None})
    model.__class__ = placed  # lm-eval would put its inputs on the meta device
    return lambda tokenizer, prompts: with_lm_eval(model, tokenizer, prompts, 4)


def airllm(folder, _, spill):
    """One batch, with logits only where they are read. Splitting the checkpoint into layers is not timed."""
    from airllm import AutoModel

    model = AutoModel.from_pretrained(folder, device=str(DEVICE), dtype=DTYPE, layer_shards_saving_path=spill)

    @torch.no_grad()
    def score(tokenizer, prompts):
        rows = [torch.tensor(tokenizer.encode(prompt.text)) for prompt in prompts]
        letters = [tokenizer.encode(f"{prompts[0].text} {letter}")[-1] for letter in "ABCD"]
        tokens, ends = pad_sequence(rows, batch_first=True), torch.tensor([len(row) - 1 for row in rows])
        logits = model(tokens.to(DEVICE), use_cache=False, logits_to_keep=ends.to(DEVICE)).logits
        return logits.diagonal().T.float().log_softmax(1)[:, letters].cpu()

    return score


def awaited_data():
    print(flush=True)
    return json.load(sys.stdin)


def on_a_few(peer, folder, cap):
    """Its time is scaled by tokens."""
    _, prompts, requests = tokenised_task(awaited_data(), folder)
    lengths, tokenizer = requests.lengths, transformers.AutoTokenizer.from_pretrained(folder)
    chosen = list(range(len(prompts)))[:: max(1, len(prompts) // OFFLOADED_QUESTIONS)][:OFFLOADED_QUESTIONS]
    with tempfile.TemporaryDirectory() as spill:
        table, seconds, _ = measure(partial(peer(folder, cap, spill), tokenizer, [prompts[i] for i in chosen]), DEVICE)
    return {"seconds": seconds * lengths.sum() / lengths[chosen].sum(), "rows": chosen, "logprobs": table.tolist()}


def evaluated(way, folder, cap):
    model, settings = folder, {"max_memory": cap, "device": DEVICE, "dtype": DTYPE}
    if way == "resident":
        model, settings = (
            transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=DTYPE, device_map={"": DEVICE}, use_kernels=False
            ),
            {},
        )
    if ON_GPU:  # compiles the kernels
        evaluate(model, data="sample", limit=1, shots=0, progress=False, **settings)
    data, audit_seconds, passes = awaited_data(), [], Audit.passes

    def timed_audit(*args):
        start = time.process_time()
        passed = passes(*args)
        audit_seconds.append(time.process_time() - start)
        return passed

    start = time.process_time()  # the wall clock would count the other run's turns
    with patch.object(Audit, "passes", timed_audit):
        result = evaluate(model, progress=False, **settings, **data)
    audit_share = 0 if ON_GPU else sum(audit_seconds) / (time.process_time() - start)
    stats = result.stats
    logprobs = [question.logprobs for question in result.questions]
    return {
        "seconds": stats.seconds,
        "tokens": stats.computed_tokens,
        "audit_share": audit_share,
        "streamed": stats.streamed,
        "logprobs": logprobs,
    }


if __name__ == "__main__":
    way, folder, cap = sys.argv[1:]
    peer = {"offloaded": offloaded, "AirLLM": airllm}.get(way)
    facts = on_a_few(peer, folder, cap) if peer else evaluated(way, folder, cap)
    resident_set = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print(json.dumps(facts | {"peak": torch.cuda.max_memory_reserved() if ON_GPU else resident_set}))
