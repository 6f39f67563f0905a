"""The templates are model-written, each in the manner of a family of real ones."""

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.cli import main
from mmlu_fast.errors import ModelError, UsageError
from mmlu_fast.prompts.chat import ChatTemplate, ChatUse
from tests.prompts.test_prompts import warnings_of
from tests.tiny import CHAT, QUICK, logprobs_of, make_tokenizer, saved

LETTERS = ChatUse(answers_at_once=True)
SWITCHED = CHAT + "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
NO_SYSTEM = CHAT.replace("in messages", "in messages if m.role != 'system'")
ONE = QUICK | {"limit": 1, "shots": 1}


@pytest.fixture(scope="module")
def with_template():
    tokenizer = make_tokenizer()

    def use(template):
        tokenizer.chat_template = template
        return tokenizer

    return use


def template(generation="", reply="", last_reply=None):
    """Each argument is what comes after the assistant's role: in the generation prompt, or before a reply."""
    last_reply = reply if last_reply is None else last_reply
    before = "{% if m.role == 'assistant' %}{% if loop.last %}" + last_reply + "{% else %}" + reply + "{% endif %}"
    turns = CHAT.replace("{{ m.content }}", before + "{% endif %}{{ m.content }}")
    return turns + "{% if add_generation_prompt %}" + generation + "{% endif %}"


@pytest.mark.parametrize(
    ("source", "ending", "arguments"),
    [
        (template(), "", {}),
        (template(last_reply="<think></think>"), "", {}),
        (template("<|channel>thought\n<channel|>"), "<|channel>thought\n<channel|>", {}),
        (template("</think>", reply="</think>"), "</think>", {}),
        (template("{{ '<think>' if enable_thinking }}"), "", {}),
        (template("<|response|>"), "<|response|>", {}),
        (SWITCHED, "<think></think>", {"enable_thinking": False}),
        (template("{{ '<t></t>' if enable_thinking is false }}"), "<t></t>", {"enable_thinking": False}),
        (template("{{ '</think>' if thinking is false else '<think>' }}"), "</think>", {"thinking": False}),
        (
            template("{{ '<x:think></x:think>' if thinking_budget == 0 }}"),
            "<x:think></x:think>",
            {"thinking_budget": 0},
        ),
        (template("<think>\n", last_reply="<think>\n\n</think>\n"), "<think>\n\n</think>\n", {}),
        (template("<think>\n") + "{# </think> #}", "<think>\n\n</think>\n\n", {}),
        (template("[PONDER]") + "{# [/PONDER] #}", "[PONDER][/PONDER]\n\n", {}),
        (template("<|START_THINKING|>", reply="<|SAY|>") + "{# <|END_THINKING|> #}", None, {}),
        (template(reply="<|channel|>final<|message|>"), "<|channel|>final<|message|>", {}),
        (template(reply="<think></think>"), "<think></think>", {}),
    ],
    ids=lambda value: "" if isinstance(value, str) and "messages" in value else None,
)
def test_the_answer_is_read_after_any_thinking_block(with_template, source, ending, arguments):
    chat = ChatTemplate(with_template(source), {}, LETTERS)
    ending = "<|START_THINKING|><|END_THINKING|><|SAY|>" if ending is None else ending
    assert chat.render("", [], "Two?") == "<s>[user]\nTwo?</s>\n[assistant]\n" + ending
    assert chat.arguments == arguments and warnings_of(chat) == []


@pytest.mark.parametrize(
    "opening",
    ["<think>", "<thought>", "<seed:think>", "<|START_THINKING|>", "<reasoning>", "<scratch>", "My reasoning:"],
)
def test_a_block_that_cannot_be_closed_is_refused_unless_the_model_may_write(with_template, opening):
    tokenizer = with_template(template(opening + "\n"))
    with pytest.raises(ModelError, match='protocol="cot"') as refusal:
        ChatTemplate(tokenizer, {}, LETTERS)
    assert opening in str(refusal.value)
    assert ChatTemplate(tokenizer, {}, ChatUse()).render("", [], "Two?").endswith(opening + "\n")


def test_thinking_is_off_by_default_and_on_only_when_asked_for(llama, with_template):
    def run(source, chat=True, **arguments):
        return evaluate(llama, with_template(source), chat=chat, chat_template_args=arguments, **ONE)

    default, by_hand = run(SWITCHED), run(SWITCHED, enable_thinking=False)
    assert default.settings == by_hand.settings
    assert torch.equal(logprobs_of(default), logprobs_of(run(CHAT + "<think></think>")))
    with pytest.warns(UserWarning, match="thinking was left on"):
        as_is = run(SWITCHED, chat="as-is")
    with pytest.warns(UserWarning, match="thinking was left on"):
        asked_for = run(SWITCHED, enable_thinking=True)
    assert (as_is.settings.chat, as_is.settings.chat_template_args) == (True, {})
    assert torch.equal(logprobs_of(as_is), logprobs_of(asked_for))
    assert not torch.equal(logprobs_of(as_is), logprobs_of(default))
    with pytest.raises(UsageError, match='True, False or "as-is"'):
        run(SWITCHED, chat="raw")


@pytest.mark.parametrize(
    ("source", "start"),
    [
        (NO_SYSTEM, ""),
        ("{{ raise_exception('no') if messages[0].role == 'system' }}" + CHAT, ""),
        (CHAT.replace("in messages", "in messages if m.role != 'system' or add_generation_prompt"), "It is"),
    ],
    ids=["dropped", "refused", "dropped before a started reply"],
)
def test_a_system_prompt_with_no_place_goes_into_the_first_user_turn(with_template, source, start):
    chat = ChatTemplate(with_template(source), {}, ChatUse(needs_system_message=True, has_start=bool(start)))
    assert chat.render("Be brief.", [("One?", "B")], "Two?", start).startswith("<s>[user]\nBe brief.\n\nOne?</s>")
    assert chat.render("Be brief.", [], "Two?", start).startswith("<s>[user]\nBe brief.\n\nTwo?</s>")
    assert warnings_of(chat) == []


def test_only_a_system_prompt_moves_and_not_under_as_is(llama, with_template, tmp_path, capsys):
    model = str(saved(llama, with_template(NO_SYSTEM), tmp_path))

    def prompt(*flags):
        assert main(["prompt", "anatomy", "0", "--data", "sample", "--model", model, *flags]) == 0
        return capsys.readouterr().out

    assert "[user]\nBe brief.\n\nThe following are" in prompt("--chat", "--system-prompt", "Be brief.")
    assert prompt("--chat-as-is", "--system-prompt", "Be brief.") == prompt("--chat")
