"""The text that lm-eval's `hf` back end generates for one prompt at a time, with shared prefixes computed once."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from mmlu_fast.engine import Engine, QueryStream, Run
from mmlu_fast.errors import UsageError, recorded_warnings, warn
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.prompts.stopping import has_ended
from mmlu_fast.queries import Query, Share, Stopping, Wanted

_UNDERSTOOD = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}
# What a checkpoint's generation config may set: all else may depend on padding, or is not greedy.
_HARMLESS = {"do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_length", "use_cache"}
_HARMLESS |= {"max_new_tokens", "cache_implementation", "transformers_version"}


def is_greedy(backend: Any, settings: Mapping[str, Any]) -> bool:
    """Whether it is a decoder's plain greedy decoding."""
    asked, model_defaults = normalize_gen_kwargs(settings), backend.model.generation_config.to_diff_dict()
    unusual = [key for key, value in model_defaults.items() if value and not key.endswith(("_token_id", "_config"))]
    plain = asked.keys() <= _UNDERSTOOD and not asked["do_sample"] and _HARMLESS.issuperset(unusual)
    return plain and backend.backend == "causal"


def generated(backend: Any, engine: Engine, requests: Sequence[Any], progress: bool) -> list[str]:
    """For requests with the same settings. Each goes to lm-eval's cache as it comes."""
    settings = normalize_gen_kwargs(requests[0].args[1], backend.max_gen_toks)
    until = handle_stop_sequences(settings["until"], eos=backend.tok_decode(backend.eot_token_id, False))
    if (room := backend.max_length - settings["max_gen_toks"]) < 1:
        raise UsageError(f"max_gen_toks is {settings['max_gen_toks']}, which leaves no room for a prompt in max_length")
    queries = []
    for number, request in enumerate(requests):
        tokens = backend.tok_batch_encode([request.args[0]], truncation=backend.truncation)[0][0].tolist()
        context = np.array(tokens or [backend.prefix_token_id], np.int32)
        queries.append(Query(number, f"request {number}", context[:0], context, ((int(context[0]),),)))
    engine.handle.check_ids(queries)
    if cut := sum(len(query.ending) > room for query in queries):
        warn(f"{cut:,} of {len(queries):,} contexts were shortened to fit {room:,} tokens, losing their first")
    new = backend.model.generation_config.max_new_tokens or settings["max_gen_toks"]  # transformers prefers the first
    run = Run(engine, QueryStream([queries], len(queries), Wanted(room, logprobs=False, new_tokens=new)))
    stopping = Stopping(partial(has_ended, backend.tokenizer, until) if until else None, own_penalties=True)
    texts, bar = [""] * len(requests), ProgressBar()
    with (
        recorded_warnings(),
        closing(bar),
        closing(run.generate(stopping, Share(), bar if progress else None)) as steps,
    ):
        for found in chain.from_iterable(steps):
            texts[found.number] = text = _text(backend, found.tokens, until)
            backend.cache_hook.add_partial("generate_until", requests[found.number].args, text)
    return texts


def _text(backend: Any, tokens: list[int], until: list[str]) -> str:
    if isinstance(end := backend.think_end_token, int):
        thought = len(tokens) - tokens[::-1].index(end) if end in tokens else 0
        return postprocess_generated_text(backend.tok_decode(tokens[thought:]).lstrip(), until, None)
    return postprocess_generated_text(backend.tok_decode(tokens), until, end)
