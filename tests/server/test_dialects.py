"""Servers that answer in a way of their own, or not as asked. Each mock follows the named server's source."""

import math

import pytest

from mmlu_fast import Server, evaluate, load_result
from mmlu_fast.cli import main
from mmlu_fast.data import load_questions
from mmlu_fast.errors import ServerError
from tests.server.test_server import ONE
from tests.tiny import QUICK

OLLAMA = {"system_fingerprint": "fp_ollama"}
LONG_SYSTEM_PROMPT = "word " * 500


def edit_replies(mock, edit):
    """`edit(body, reply)` changes the usual reply in place."""

    def rule(handler, body):
        reply = mock.completion(body)
        edit(body, reply)
        return handler.send(200, reply)

    mock.rule = rule


def added(*logprobs):
    return math.log(sum(map(math.exp, logprobs)))


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("space", [" ", "", "▁"])
def test_a_letters_two_spacings_are_judged_together(mock, chat, space):
    stray = "A" if space else " A"
    mock.top = lambda *_: {space + "B": -0.05, space + "C": -4, space + "A": -5, space + "D": -5, stray: -14}
    (question,) = evaluate(mock.url, chat=chat, **ONE).questions
    assert question.prediction == 1 and question.missing is None
    assert question.logprobs == pytest.approx((added(-5, -14), -0.05, -4, -5), abs=1e-9)


def test_tokens_that_vllm_puts_under_one_key_are_both_counted(mock):
    ranked = [("B", -0.5), ("The", -2.0), ("C", -2.5), ("The", -3.0), ("A", -3.5), ("D", -4.0), ("x", -5.0)]
    ranked += [("B", -6.0), ("A", -7.0), ("C", -8.0), ("y", -9.0)]

    def as_vllm(body, reply):
        top = dict(ranked[: body["logprobs"]])  # the last value of each text, in the place of its first
        reply["choices"][0]["logprobs"] = {"tokens": ["B"], "token_logprobs": [-0.5], "top_logprobs": [top]}

    edit_replies(mock, as_vllm)
    (question,) = evaluate(mock.url, **ONE).questions
    assert question.logprobs == pytest.approx((added(-3.5, -7), added(-0.5, -6), added(-2.5, -8), -4))
    assert question.prediction == 1


def test_a_model_that_changes_during_a_run_is_an_error(mock, tmp_path):
    edit_replies(mock, lambda _, reply: reply.update(model="toy-1" if len(mock.bodies) < 4 else "toy-2"))
    with pytest.raises(ServerError, match="model changed during the run, from 'toy-1' to 'toy-2'"):
        evaluate(Server(mock.url, concurrency=1), output=tmp_path, **QUICK)
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    ("context", "system_prompt"), [(16, None), (520, LONG_SYSTEM_PROMPT)], ids=["most", "a little"]
)
def test_a_prompt_that_the_server_cuts_is_an_error(mock, chat, context, system_prompt):
    def cut(_, reply):
        reply["usage"]["prompt_tokens"] = min(reply["usage"]["prompt_tokens"], context)

    edit_replies(mock, cut)
    with pytest.raises(ServerError, match=rf"row \d: the server cut the prompt: it counts {context} tokens"):
        evaluate(mock.url, chat=chat, system_prompt=system_prompt, **QUICK)


def test_a_server_that_ignores_the_name_is_not_scored_under_it(mock):
    edit_replies(mock, lambda _, reply: reply.update(model="toy"))
    with pytest.warns(UserWarning, match="lists toy"), pytest.raises(ServerError, match="with 'toy', not 'large'"):
        evaluate(Server(mock.url, "large"), **ONE)


def test_shots_that_ollama_drops_from_a_chat_are_an_error(mock):
    def drop_first_shot(body, reply):
        kept = [body["messages"][0], *body["messages"][3:]]
        reply["usage"]["prompt_tokens"] = sum(len(message["content"]) for message in kept) // 3

    edit_replies(mock, drop_first_shot)
    with pytest.raises(ServerError, match="the server cut the prompt"):
        evaluate(mock.url, chat=True, system_prompt=LONG_SYSTEM_PROMPT, **QUICK)


@pytest.mark.parametrize("tokens_per_word", [0.5, 1.5])
def test_whole_prompts_cost_few_further_requests(mock, tokens_per_word):
    def count(_, reply):
        reply["usage"]["prompt_tokens"] = int(reply["usage"]["prompt_tokens"] * tokens_per_word)

    edit_replies(mock, count)
    result = evaluate(Server(mock.url, concurrency=1), system_prompt=LONG_SYSTEM_PROMPT, **QUICK)
    assert len(result.questions) < len(mock.bodies) <= len(result.questions) + 2


@pytest.mark.parametrize("protocol", ["lm-eval", "cot"])
@pytest.mark.parametrize("way", ["status", "finish_reason", "refusal"])
def test_a_content_filter_leaves_one_question_unanswered(mock, tmp_path, protocol, way):
    refused = load_questions("sample").questions[1].text
    replies = {
        "status": (400, {"error": {"message": "The response was filtered", "code": "content_filter"}}),
        "finish_reason": (200, {"choices": [{"finish_reason": "content_filter"}]}),
        "refusal": (200, {"choices": [{"finish_reason": "stop", "message": {"content": None, "refusal": "No."}}]}),
    }
    mock.rule = lambda handler, body: refused in body["messages"][-1]["content"] and handler.send(*replies[way])
    with pytest.warns(UserWarning, match="content filter refused 1 of 8 questions"):
        result = evaluate(mock.url, protocol=protocol, chat=True, output=tmp_path, **QUICK)
    assert [q.index for q in result.questions if q.prediction is None] == [1] and result.questions[1].filtered
    assert (result.filtered, result.unanswered, result.missing_letters, len(result.warnings)) == (1, 1, 0, 1)
    assert load_result(tmp_path) == result and "1 of those refused by the server's content filter" in str(result)
    if way == "status":
        assert main(["show", str(tmp_path)]) == 0 and "filtered" in result.to_csv()


def test_tgis_limits_are_understood(mock):
    def as_tgi(handler, body):
        if "prompt" in body:
            return handler.send(200, {"choices": [{"text": " A", "logprobs": None, "finish_reason": "length"}]})
        if body["top_logprobs"] > 5:
            problem = f"`top_n_tokens` must be >= 0 and <= 5. Given: {body['top_logprobs']}"
        elif len(body["messages"]) > 4:
            problem = "`inputs` must have less than 90 tokens. Given: 120"
        else:
            return False
        return handler.send(422, {"error": f"Input validation error: {problem}", "error_type": "validation"})

    mock.rule = as_tgi
    with pytest.warns(UserWarning, match="1 of 1 prompts were shortened"):
        assert evaluate(mock.url, protocol="original", chat=True, **ONE).missing_letters == 0
    assert [body["top_logprobs"] for body in mock.bodies] == [100, 5, 5]
    with pytest.raises(ServerError, match="try chat=True"):
        evaluate(mock.url, **ONE)


@pytest.mark.parametrize("protocol", ["lm-eval", "cot"])
def test_ollamas_completions_are_not_taken_for_plain_ones(mock, tmp_path, protocol):
    edit_replies(mock, lambda _, reply: reply.update(OLLAMA))
    with pytest.raises(ServerError, match=r"Ollama.*chat=True"):
        evaluate(mock.url, protocol=protocol, output=tmp_path, **ONE)
    assert not list(tmp_path.glob("*.json*"))
    assert evaluate(mock.url, protocol=protocol, chat=True, **ONE).settings.chat


def test_a_server_is_asked_not_to_think_only_where_letters_are_read(mock):
    def switches(**settings):
        evaluate(mock.url, **ONE | {"chat": True} | settings)
        return mock.bodies[-1].get("chat_template_kwargs")

    assert switches(chat_template_args={"x": 1}) == {"x": 1, "enable_thinking": False, "thinking": False}
    assert switches(chat_template_args={"enable_thinking": True}) == {"enable_thinking": True}
    assert switches(protocol="cot") is switches(chat="as-is") is switches(chat=False) is None
    mock.rule = lambda own, body: "chat_template_kwargs" in body and own.refuse(400, "Unrecognized request argument")
    assert switches() is None
    with pytest.raises(ServerError, match="Unrecognized"):
        switches(chat_template_args={"x": 1})


@pytest.mark.parametrize("sign", ["tag", "reasoning", "held back"])
@pytest.mark.parametrize("can_stop", [True, False])
def test_a_letter_is_never_read_from_a_reply_that_thinks(mock, sign, can_stop):
    def think(body, reply):
        if can_stop and body.get("reasoning_effort") == "none":
            return
        first = "<seed:think>" if sign == "tag" else "Okay"
        top = [{"token": first, "logprob": -0.01}, {"token": "A", "logprob": -9.0}]
        logprobs = None if sign == "held back" else {"content": [{"top_logprobs": top}]}
        message = {"content": "", "reasoning": first if sign == "reasoning" else None}
        reply.update(OLLAMA, choices=[{"message": message, "logprobs": logprobs}])

    mock.top = lambda *_: {"C": -0.1, "A": -3.0, "B": -4.0, "D": -5.0}
    edit_replies(mock, think)
    if can_stop:
        assert [q.prediction for q in evaluate(mock.url, chat=True, **QUICK).questions] == [2] * 8
    else:
        with pytest.raises(ServerError, match=r'starts by thinking.*protocol="cot"'):
            evaluate(mock.url, chat=True, **QUICK)


@pytest.mark.parametrize("written", ["Okay, so A.\n</think>\n\nA", "Okay, so A."])
def test_a_thinking_block_that_the_servers_template_opens_is_found_by_its_end(mock, written):
    mock.top = lambda *_: {"Okay": -0.01, "A": -9.0, "B": -10.0, "C": -11.0, "D": -12.0}
    mock.write = lambda _: {"content": written}
    if "</think>" in written:
        with pytest.raises(ServerError, match=r'starts by thinking.*protocol="cot"'):
            evaluate(mock.url, chat=True, **QUICK)
    else:  # it is only wordy
        assert [q.prediction for q in evaluate(mock.url, chat=True, **QUICK).questions] == [0] * 8
        assert sum("logprobs" not in body for body in mock.bodies) == 1


def test_a_system_message_that_is_refused_goes_into_the_first_user_turn(mock):
    mock.rule = lambda own, body: (
        body["messages"][0]["role"] == "system" and own.refuse(400, "System role not supported")
    )
    evaluate(mock.url, chat=True, system_prompt="Be brief.", **ONE)
    assert mock.bodies[-1]["messages"][0]["content"].startswith("Be brief.\n\nThe following are")


@pytest.mark.parametrize(
    ("drops", "chat", "role"), [(True, True, "user"), (False, True, "system"), (True, "as-is", "system")]
)
def test_a_system_message_that_the_server_drops_goes_into_the_first_user_turn(mock, drops, chat, role):
    seen = {}  # by question, the first message of its last request

    def count(body, reply):
        kept = [message for message in body["messages"] if not (drops and message["role"] == "system")]
        reply["usage"]["prompt_tokens"] = sum(len(message["content"].split()) for message in kept)
        seen[body["messages"][-1]["content"]] = body["messages"][0]

    edit_replies(mock, count)
    result = evaluate(mock.url, chat=chat, system_prompt="Be an expert.", **QUICK)
    firsts = [first for asked, first in seen.items() if asked.endswith("Answer:")]
    assert len(firsts) == len(result.questions)
    assert {(first["role"], first["content"][:13]) for first in firsts} == {(role, "Be an expert.")}
