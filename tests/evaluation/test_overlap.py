"""Tokenising beside the work, in stages, and runs on several threads."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo import eval_frame

from mmlu_fast import evaluate
from mmlu_fast.engine.layers.sublayer import Sublayer
from mmlu_fast.engine.packing import stages
from mmlu_fast.errors import ModelError
from mmlu_fast.prompts.encoder import QueryEncoder
from tests.engine.families import rope
from tests.engine.test_conformance import Fresh
from tests.engine.test_streaming import least_budget
from tests.tiny import QUICK, assert_scores, make_model, own_logprobs, saved

EVERY_SUBJECT = {"subjects": None, "limit": 2}


@pytest.fixture
def small_stages(monkeypatch):
    monkeypatch.setattr(stages, "_FIRST_TOKENS", 100)


@pytest.mark.parametrize("kind", ["loaded", "by name", "output", "streamed"])
def test_packs_run_before_the_last_questions_are_tokenised(
    llama, llama_folder, tokenizer, tmp_path, monkeypatch, small_stages, kind
):
    settings = {"output": tmp_path} if kind == "output" else {}
    if kind == "streamed":
        settings = {"max_memory": least_budget(llama_folder, **EVERY_SUBJECT)}
    started, groups, encode, call = threading.Event(), [], QueryEncoder.encode, Sublayer.__call__

    def encode_late(self, prompts):
        groups.append(threading.current_thread())
        assert len(groups) < 4 or started.wait(60), "the run waited for all its tokens"
        return encode(self, prompts)

    def noted(self, states, inputs):
        if not inputs.attention.isolate:
            started.set()
        return call(self, states, inputs)

    monkeypatch.setattr(QueryEncoder, "encode", encode_late)
    monkeypatch.setattr(Sublayer, "__call__", noted)
    interval = sys.getswitchinterval()
    result = evaluate(
        llama if kind == "loaded" else llama_folder, tokenizer, device="cpu", **QUICK | EVERY_SUBJECT | settings
    )
    assert len(groups) > 3 and threading.main_thread() not in groups and sys.getswitchinterval() == interval
    assert_scores(result, own_logprobs(llama, tokenizer, **EVERY_SUBJECT))


def rows(**texts):
    return [{"subject": name, "question": text, "choices": ["a", "b"], "answer": "A"} for name, text in texts.items()]


LONGER_LATER = rows(first="question " * 60, second="question " * 55, third="question " * 50, last="zq" * 120)


def test_a_prompt_with_more_tokens_than_its_text_suggests(tokenizer, tmp_path, small_stages):
    folder = saved(make_model("mistral", sliding_window=200), tokenizer, tmp_path)
    settings = {"data": LONGER_LATER, "subjects": None, "shots": 0}
    expected = [q.logprobs for q in evaluate(folder, path="plain", device="cpu", **QUICK | settings).questions]
    least = least_budget(folder, **settings)
    assert least == least_budget(folder, **settings | {"data": LONGER_LATER[3:]})
    for budget in (None, least):
        assert_scores(evaluate(folder, device="cpu", max_memory=budget, **QUICK | settings), torch.tensor(expected))


def test_dynamic_rope_does_not_remember_an_earlier_stage(tokenizer, small_stages):
    model = make_model("llama", max_position_embeddings=64, **rope("dynamic", factor=4.0))
    result = evaluate(model, tokenizer, max_length=2048, **QUICK | EVERY_SUBJECT)
    assert_scores(result, own_logprobs(Fresh(model), tokenizer, **EVERY_SUBJECT))


def test_a_fault_in_a_late_question_is_raised_and_nothing_is_saved(llama, tokenizer, tmp_path, small_stages):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens([f"<new{i}>" for i in range(300)])
    with pytest.raises(ModelError, match="first too large in late row 0"):
        evaluate(llama, tokenizer, data=LONGER_LATER + rows(late="<new299>"), output=tmp_path, progress=False)
    assert not list(tmp_path.glob("*.json*")) and "mmlu_fast-tokeniser" not in str(threading.enumerate())


def test_two_threads_with_models_that_share_a_config(llama, tokenizer, monkeypatch):
    models = [llama, copy.deepcopy(llama, {id(llama.config): llama.config})]
    expected, own = own_logprobs(llama, tokenizer), Sublayer.__call__
    both_in, first_out, met = threading.Barrier(2), threading.Event(), set()

    def meeting(self, *args, **how):  # the first in is the first out, so that undoing in turn would go wrong
        if (thread := threading.current_thread()) not in met:
            met.add(thread)
            first_in.set()
            both_in.wait(60)
            if thread.name.endswith("1"):
                first_out.wait(60)
        return own(self, *args, **how)

    monkeypatch.setattr(Sublayer, "__call__", meeting)
    first_in = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(evaluate, models[0], tokenizer, **QUICK)
        first.add_done_callback(lambda _: first_out.set())
        first_in.wait(60)
        results = [pool.submit(evaluate, models[1], tokenizer, **QUICK).result(), first.result()]
        results += pool.map(lambda model: evaluate(model, tokenizer, path="tree", pack_tokens=16, **QUICK), models)
    assert [result.stats.path for result in results] == ["fused", "fused", "tree", "tree"]
    for result in results:
        assert_scores(result, expected)
    assert eval_frame._stance.stance == "default" and torch.backends.cuda.cudnn_sdp_enabled()
    assert models[0].config is models[1].config and llama.config._attn_implementation == "sdpa"
