import json
import time
from itertools import groupby

import pytest

from mmlu_fast import Server, compare, evaluate, load_result
from mmlu_fast.cli import main
from mmlu_fast.data import load_questions
from mmlu_fast.errors import ResultError, ServerError, UsageError
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.server.mock import Mock, logprobs_for
from tests.tiny import QUICK

pytest.importorskip("openai")

ONE = QUICK | {"subjects": ["anatomy"], "limit": 1}
KEY = "sk-very-secret"


def expected_logprobs(protocol="lm-eval", shots=2, limit=4):
    data, own = load_questions("sample", subjects=QUICK["subjects"], limit=limit), PROTOCOLS[protocol]
    prompts = [own.prompt(q, list(map(own.turn, data.examples[q.subject][:shots]))) for q in data.questions]
    return [tuple(logprobs_for(prompt).values()) for prompt in prompts]


def test_letters_are_read_as_the_paper_read_them(mock, tmp_path):
    result = evaluate(mock.url, output=tmp_path, **QUICK)
    assert [q.logprobs for q in result.questions] == expected_logprobs()
    assert {(b["max_tokens"], b["temperature"], b["logprobs"], b["model"]) for b in mock.bodies} == {(1, 0, 100, "toy")}
    assert result.stats.prompt_tokens == sum(len(body["prompt"].split()) for body in mock.bodies)
    assert (result.stats.generated_tokens, result.model.server) == (8, mock.url)
    assert load_result(tmp_path) == result and compare(tmp_path, result).changed == 0
    assert mock.url in result.report(tmp_path / "report.html").read_text()


def test_a_subjects_questions_go_together_within_the_concurrency(mock):
    mock.rule = lambda *_: time.sleep(0.05)
    evaluate(Server(mock.url, concurrency=3), **QUICK | {"limit": 6})
    assert mock.most_open == 3
    assert len(list(groupby(body["prompt"][:75] for body in mock.bodies))) <= 4  # where two subjects meet they may mix


def test_llama_cpp_gets_one_question_of_each_subject_at_a_time(mock):
    mock.owner, mock.rule = "llamacpp", lambda *_: time.sleep(0.05)
    result = evaluate(mock.url, **QUICK | {"shots": 5})
    assert mock.most_open == 2 and [q.logprobs for q in result.questions] == expected_logprobs(shots=5)


def test_chat_sends_messages(mock):
    protocol = {"header": "On {{ subject }}.", "question": "{{ question }}", "assistant_start": "It is"}
    mock.top = lambda *_: {" A": -3.0, " B": -1.0, " C": -2.0, "ĠD": -4.0, "a": -0.5}
    settings = {"chat": True, "system_prompt": "Be {{ brief }}.", "chat_template_args": {"enable_thinking": False}}
    result = evaluate(mock.url, protocol=protocol, **ONE | settings | {"shots": 1})
    body, data = mock.bodies[0], load_questions("sample")
    shot = data.examples["anatomy"][0]
    said = [
        "Be {{ brief }}.\n\nOn anatomy.",
        shot.text,
        f"It is {'ABCD'[shot.answer]}",
        data.questions[0].text,
        "It is",
    ]
    assert [message["content"] for message in body["messages"]] == said
    assert body["continue_final_message"] and body["chat_template_kwargs"] == {"enable_thinking": False}
    assert result.questions[0].logprobs == (-3, -1, -2, -4)


@pytest.mark.parametrize(
    ("most", "complaint"),
    [
        (20, "Requested sample logprobs of {}, which is greater than max allowed: 20"),
        (5, "Invalid value for logprobs"),
        (20, "top_logprobs must be between 0 and 20"),
    ],
)
def test_the_servers_limit_on_top_tokens_is_learnt_once(mock, most, complaint):
    mock.rule = lambda own, body: body["logprobs"] > most and own.refuse(400, complaint.format(body["logprobs"]))
    assert [q.logprobs for q in evaluate(mock.url, **QUICK).questions] == expected_logprobs()
    assert [body["logprobs"] for body in mock.bodies] == [n for n in (100, 20) if n > most] + [most] * 8


def test_letters_that_are_not_among_the_top_are_counted_and_never_taken_for_a(mock, tmp_path):
    lost = load_questions("sample").questions[1].text
    mock.top = lambda text, _: {"x": -1.0, "y": -2.0} | ({} if lost in text else {" C": -3.0, " A": -9999.0})
    with pytest.warns(UserWarning, match="25 letters, in 8 of 8 questions.*1 questions had no letter"):
        result = evaluate(mock.url, output=tmp_path, **QUICK)
    assert [q.prediction for q in result.questions] == [2, None, *[2] * 6]
    assert result.questions[0].logprobs == (-100, -100, -3, -100)
    assert (result.missing_letters, result.unanswered) == (25, 1) and "25 letters not among" in str(result)
    assert main(["show", str(tmp_path)]) == 0


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("way", ["none", "only the chosen", "refused", "no letter"])
def test_a_server_without_log_probabilities_points_to_cot(mock, tmp_path, chat, way):
    mock.top = lambda *_: {"only the chosen": {" A": -0.1}, "no letter": {"<think>": -0.1, "Let": -5.0}}.get(way)
    mock.rule = lambda own, _: way == "refused" and own.refuse(400, "logprobs is not supported with this model")
    with pytest.raises(ServerError, match='protocol="cot"'):
        evaluate(mock.url, chat=chat, output=tmp_path, **QUICK)
    assert not list(tmp_path.glob("*.json*"))


@pytest.mark.parametrize(
    "fault",
    [
        lambda own: own.refuse(500, "oops"),
        lambda own: own.server.ended.wait(),
        lambda own: own.send(200, b'{"choices": [{"te', length=500),
        lambda own: own.send(200, b'{"choices": [{"te'),
        lambda own: own.send(200, {"choices": []}),
        lambda own: None,
    ],
    ids=["500", "a hang", "cut short", "cut JSON", "no choice", "no reply"],
)
def test_a_passing_fault_is_tried_again_and_a_lasting_one_is_named(mock, fault):
    mock.faults = [fault]
    result = evaluate(Server(mock.url, timeout=0.5), **ONE)
    assert result.questions[0].logprobs == expected_logprobs()[0] and len(mock.bodies) >= 2
    mock.faults = [fault] * 2
    with pytest.raises(ServerError, match=f"anatomy row 0: .*{mock.url}"):
        evaluate(Server(mock.url, timeout=0.5, retries=1), **ONE)
    assert not mock.faults


def test_retry_after_is_honoured(mock):
    times = []
    mock.faults = [lambda own: own.refuse(429, "slow down", Retry_After="1") and times.append(time.monotonic())]
    mock.rule = lambda *_: times.append(time.monotonic())
    evaluate(mock.url, **ONE)
    assert times[1] - times[0] > 0.9


def test_a_run_resumes_and_counts_all_its_tokens(mock, tmp_path):
    whole = evaluate(mock.url, **QUICK)
    mock.bodies.clear()
    mock.rule = lambda own, _: len(mock.bodies) > 5 and own.refuse(503, "gone")
    with pytest.raises(ServerError, match="503: gone"):
        evaluate(Server(mock.url, concurrency=1, retries=0), output=tmp_path, **QUICK)
    mock.rule, mock.bodies = lambda *_: False, []
    resumed = evaluate(mock.url, output=tmp_path, **QUICK)
    assert len(mock.bodies) == 5 + 3  # the saved answers are checked, and then the rest asked
    assert resumed.questions == whole.questions
    assert resumed.stats.computed_tokens < resumed.stats.prompt_tokens == whole.stats.prompt_tokens
    mock.models = ["another"]
    with pytest.raises(ResultError, match="differs in model"):
        evaluate(mock.url, output=tmp_path, **QUICK)


def test_a_long_prompt_follows_the_protocols_rule_or_is_named(mock):
    complaint = "This model's maximum context length is 64 tokens. However, you requested 90 tokens"
    mock.rule = lambda own, body: body["prompt"].count("Answer:") > 2 and own.refuse(400, complaint)
    with pytest.warns(UserWarning, match="8 of 8 prompts were shortened to fit, losing shots first"):
        result = evaluate(mock.url, protocol="original", **QUICK)
    assert [q.logprobs for q in result.questions] == expected_logprobs("original", shots=1)
    with pytest.raises(ServerError, match=r"row \d is too long for the server"):
        evaluate(mock.url, **QUICK)


def test_the_papers_limit_holds_on_a_server_with_a_longer_context(mock):
    spare = evaluate(mock.url, protocol="original", **ONE).stats.prompt_tokens
    with pytest.warns(UserWarning, match="shortened"):
        result = evaluate(mock.url, protocol="original", system_prompt="word " * (2049 - spare), **ONE)
    assert result.stats.prompt_tokens <= 2048 and mock.bodies[-1]["prompt"].count("Answer:") == 2


def test_cot_keeps_cut_and_missing_answers_apart(mock, tmp_path):
    replies = [
        {"reasoning_content": "Answer: A? No.", "content": "Answer: C"},
        {"content": "The answer is A", "finish_reason": "length"},
        {"reasoning": "Answer: A", "content": None},
        {"content": "<think>Answer: A</think>\n**Answer:** (D)"},
    ]
    texts = [q.text for q in load_questions("sample", subjects=["anatomy"]).questions]
    mock.write = lambda text: next(reply for reply, own in zip(replies, texts, strict=False) if own in text)
    with pytest.warns(UserWarning, match="1 of 4 answers were cut off"):
        evaluate(mock.url, protocol="cot", chat=True, max_new_tokens=77, output=tmp_path, **ONE | {"limit": 4})
    result = load_result(tmp_path)
    assert [q.prediction for q in result.questions] == [2, None, None, 3]
    assert (result.cut_off, result.unanswered, result.settings.max_new_tokens) == (1, 1, 77)
    assert all(body["max_tokens"] == 77 and "logprobs" not in body for body in mock.bodies)


def test_a_reasoning_api_gets_the_arguments_that_it_takes(mock):
    def rule(own, body):
        if "max_tokens" in body:
            return own.refuse(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return "temperature" in body and own.refuse(400, "Unsupported value: 'temperature' does not support 0")

    mock.rule = rule
    with pytest.warns(UserWarning, match="answers are sampled"):
        assert evaluate(mock.url, protocol="cot", chat=True, **ONE).questions[0].prediction == 1


def test_the_key_is_sent_but_never_saved_or_printed(mock, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MMLU_FAST_API_KEY", KEY + "\n")
    command = ["run", mock.url, "--data", "sample", "--limit", "1", "--concurrency", "2"]
    assert main([*command, "--json", "--output", str(tmp_path)]) == 0
    mock.rule = lambda own, _: own.refuse(401, f"Incorrect API key: {own.headers['Authorization']}")
    assert main(command) == 2
    assert {headers["Authorization"] for headers in mock.headers} == {f"Bearer {KEY}"}
    with pytest.raises(ServerError, match="401") as refusal:
        evaluate(Server(mock.url, api_key=KEY), **ONE)
    shown = [*capsys.readouterr(), str(refusal.getrepr(funcargs=False)), repr(Server(mock.url))]
    assert KEY not in json.dumps([shown, (tmp_path / "result.json").read_text()])


def test_nothing_is_contacted_but_the_url(mock, monkeypatch):
    other = Mock()
    for name in ("http_proxy", "HTTP_PROXY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, other.url.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    mock.faults = [lambda own: own.refuse(307, "moved", Location=other.url + "/completions")]
    try:
        with pytest.raises(ServerError, match="Redirects are not followed"):
            evaluate(mock.url, **ONE)
    finally:
        other.close()
    assert (len(mock.bodies), other.bodies) == (1, [])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"protocol": "continuation"}, "whole choices"),
        ({"protocol": "unifiedqa", "shots": 0}, "encoder-decoder"),
        ({"max_length": 100}, "max_length needs a tokenizer"),
        ({"dtype": "float16"}, "dtype is for a model that runs here"),
        ({"reference": "gpt2"}, "reference is for a model that runs here"),
    ],
)
def test_what_a_server_cannot_do_is_refused(mock, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        evaluate(mock.url, **ONE | settings)
    assert not mock.bodies


def test_the_model_is_the_only_one_listed_or_is_named(mock):
    mock.models = ["one", "two"]
    with pytest.raises(UsageError, match=r"2 models \(one, two\)"):
        evaluate(mock.url, **ONE)
    assert evaluate(Server(mock.url, "two"), **ONE).model.name == mock.bodies[0]["model"] == "two"
    with pytest.warns(UserWarning, match="lists one, two, not three"):
        evaluate(Server(mock.url, "three"), **ONE)
    with pytest.raises(ServerError, match="ends in /v1"):
        evaluate(mock.url.removesuffix("/v1"), **ONE)


@pytest.mark.parametrize(
    "arguments",
    [{"url": "localhost/v1"}, {"url": f"http://me:{KEY}@host/v1"}, {"url": f"http://host/v1?key={KEY}"}]
    + [{"url": "http://host/v1"} | own for own in ({"concurrency": 0}, {"timeout": 0}, {"api_key": f"{KEY}\nx"})]
    + [{"url": "http://host/v1", "proxy": f"me:{KEY}@proxy"}, {"url": "https://host\\.api.openai.com/v1"}],
)
def test_a_bad_address_is_refused_without_quoting_it(arguments):
    with pytest.raises(UsageError) as refusal:
        Server(**arguments)
    assert KEY not in str(refusal.value)


def test_a_sweep_takes_a_server(mock, tmp_path, capsys):
    flags = ["--data", "sample", "--limit", "1", "--shots", "0,1", "--output", str(tmp_path)]
    assert main(["sweep", mock.url, *flags]) == 0
    assert len(list(tmp_path.glob("*/result.json"))) == 2 and "toy" in capsys.readouterr().out
