"""The other ways to get the same numbers. Each returns float32 [questions, choices] log-probabilities."""

import copy
import os
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from string import ascii_uppercase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.engine import Engine, ModelHandle
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.runtime.devices import without_cudnn_attention
from mmlu_fast.errors import import_extra
from mmlu_fast.evaluation.task import Task, TaskOptions
from mmlu_fast.scorers.local import LocalScorer


class PeerPrompt(NamedTuple):
    subject: str
    text: str
    choices: int


def tokenised_task(
    arguments: Mapping[str, Any], model: Any, tokenizer: Any = None
) -> tuple[Task, list[PeerPrompt], Requests]:
    """What `evaluate` would ask under these arguments, question by question: as text, and as tokens."""
    options, scorer = TaskOptions.of(**arguments), LocalScorer(Engine(ModelHandle(model, tokenizer)))
    task = Task(options, options.load(), scorer)
    queries = sorted(chain.from_iterable(scorer.submit(task.prompts).queries), key=lambda query: query.number)
    prompts = [PeerPrompt(q.subject, task.prompter.prompt(0, q).text, len(q.choices)) for q in task.data.questions]
    return task, prompts, Requests.build(queries, task.prompts.wanted, scorer.engine.handle.decoder_start)


@without_cudnn_attention()
def with_lm_eval(model: Any, tokenizer: Any, prompts: Sequence[PeerPrompt], batch_size: int) -> Tensor:
    """lm-eval's `hf` back end, from its requests on: its time to build tasks is not counted against it."""
    backend = import_extra("lm_eval.models.huggingface", "lm-eval").HFLM(
        model, tokenizer=tokenizer, batch_size=batch_size
    )
    instance = import_extra("lm_eval.api.instance", "lm-eval").Instance
    pairs = [(prompt.text, f" {letter}") for prompt in prompts for letter in ascii_uppercase[: prompt.choices]]
    found = backend.loglikelihood([instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
    return torch.tensor([logprob for logprob, _ in found]).view(len(prompts), -1)


@torch.no_grad()
@without_cudnn_attention()
def with_prefix_cache(model: Any, tokenizer: Any, prompts: Sequence[PeerPrompt], batch_size: int) -> Tensor:
    """The careful way by hand: a KV cache of each subject's prefix, sorted batches, and last-token logits."""
    decoder, head, tables = model.get_decoder(), model.get_output_embeddings(), []
    for _, group in groupby(prompts, key=lambda prompt: prompt.subject):
        subject_prompts = list(group)
        first = subject_prompts[0]
        sequences = tokenizer([prompt.text for prompt in subject_prompts]).input_ids
        answered = [first.text + f" {letter}" for letter in ascii_uppercase[: first.choices]]
        letters = [ids[-1] for ids in tokenizer(answered).input_ids]
        shared = min(len(os.path.commonprefix(sequences)), min(map(len, sequences)) - 1)
        output = decoder(torch.tensor([sequences[0][:shared]], device=model.device), use_cache=True)
        name = "cache" if "cache" in output else "past_key_values"
        table = torch.empty(len(sequences), len(letters), device=model.device)
        order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            suffixes = [torch.tensor(sequences[i][shared:]) for i in batch]
            cache = copy.deepcopy(output[name])
            cache.batch_repeat_interleave(len(batch))
            tokens = torch.nn.utils.rnn.pad_sequence(suffixes, batch_first=True).to(model.device)
            hidden = decoder(tokens, use_cache=True, **{name: cache}).last_hidden_state
            last = hidden[range(len(batch)), [len(suffix) - 1 for suffix in suffixes]]
            table[batch] = head(last).float().log_softmax(-1)[:, letters]
        tables.append(table)
    return torch.cat(tables).cpu()
