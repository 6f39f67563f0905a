"""The other ways to get the same numbers. Each returns float32 [questions, choices] log-probabilities."""

import copy
import os
from collections.abc import Sequence
from itertools import groupby
from string import ascii_uppercase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlu_fast.errors import import_extra


class Prompt(NamedTuple):
    subject: str
    text: str
    choices: int


def with_lm_eval(model: Any, tokenizer: Any, prompts: Sequence[Prompt], batch_size: int) -> Tensor:
    """lm-eval's `hf` back end, from its requests on: its time to build tasks is not counted against it."""
    backend = import_extra("lm_eval.models.huggingface", "lm-eval").HFLM(
        model, tokenizer=tokenizer, batch_size=batch_size
    )
    instance = import_extra("lm_eval.api.instance", "lm-eval").Instance
    pairs = [(prompt.text, f" {letter}") for prompt in prompts for letter in ascii_uppercase[: prompt.choices]]
    found = backend.loglikelihood([instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
    return torch.tensor([logprob for logprob, _ in found]).view(len(prompts), -1)


@torch.no_grad()
def with_prefix_cache(model: Any, tokenizer: Any, prompts: Sequence[Prompt], batch_size: int) -> Tensor:
    """What a careful person writes by hand: a cached prefix a subject, sorted batches, logits at the last token."""
    decoder, head, tables = model.get_decoder(), model.get_output_embeddings(), []
    for _, group in groupby(prompts, key=lambda prompt: prompt.subject):
        own = list(group)
        sequences = tokenizer([prompt.text for prompt in own]).input_ids
        endings = [own[0].text + f" {letter}" for letter in ascii_uppercase[: own[0].choices]]
        letters = [ids[-1] for ids in tokenizer(endings).input_ids]
        shared = min(len(os.path.commonprefix(sequences)), min(map(len, sequences)) - 1)
        output = decoder(torch.tensor([sequences[0][:shared]], device=model.device), use_cache=True)
        name = "cache" if "cache" in output else "past_key_values"
        table = torch.empty(len(own), len(letters), device=model.device)
        order = sorted(range(len(own)), key=lambda i: len(sequences[i]))
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            rests = [torch.tensor(sequences[i][shared:]) for i in batch]
            cache = copy.deepcopy(output[name])
            cache.batch_repeat_interleave(len(batch))
            tokens = torch.nn.utils.rnn.pad_sequence(rests, batch_first=True).to(model.device)
            states = decoder(tokens, use_cache=True, **{name: cache}).last_hidden_state
            last = states[range(len(batch)), [len(rest) - 1 for rest in rests]]
            table[batch] = head(last).float().log_softmax(-1)[:, letters]
        tables.append(table)
    return torch.cat(tables).cpu()
