import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmlu_fast.data import Question
from mmlu_fast.errors import ModelError
from mmlu_fast.prompts.chat import ChatTemplate
from mmlu_fast.prompts.overlap import nearest_choice
from mmlu_fast.prompts.protocols import PROTOCOLS
from mmlu_fast.prompts.queries import QueryEncoder
from tests.tiny import CHAT, make_tokenizer

SHOT = Question("fine_arts", 0, "One? ", ("a", "b "), 1)
ASKED = Question("fine_arts", 1, " Two {x}?", ("C", "d", "e"), 0)
LETTERS = "The following are multiple choice questions (with answers) about"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "lm-eval",
            LETTERS + " fine arts.\n\nOne?\nA. a\nB. b \nAnswer: B\n\nTwo {x}?\nA. C\nB. d\nC. e\nAnswer:",
        ),
        (
            "original",
            LETTERS + "  fine arts.\n\nOne? \nA. a\nB. b \nAnswer: B\n\n Two {x}?\nA. C\nB. d\nC. e\nAnswer:",
        ),
        (
            "continuation",
            "The following are questions (with answers) about fine arts.\n\n"
            "Question: One?\nAnswer: b \n\nQuestion: Two {x}?\nAnswer:",
        ),
        ("unifiedqa", "two {x}? \\n (a) c (b) d (c) e"),
    ],
)
def test_prompt_to_the_byte(name, expected):
    protocol = PROTOCOLS[name]
    assert protocol.prompt(ASKED, [] if name == "unifiedqa" else [protocol.turn(SHOT)]) == expected


@pytest.fixture(scope="module", params=["bytes", "pieces", "unigram"])
def any_tokenizer(request):
    return make_tokenizer(request.param, size=400 if request.param == "unigram" else 700)


fragments = st.lists(
    st.sampled_from(["the", " the", "e", " ", "\n", "\n\n", "1", "00", ":", "é", "</s>", "Answer", "."])
)
texts = fragments.map("".join)


@settings(max_examples=120)
@given(
    joint=texts,
    rests=st.lists(texts, min_size=4, max_size=6),
    endings=st.lists(texts, min_size=1, max_size=3),
)
def test_tokens_are_those_of_whole_texts(any_tokenizer, joint, rests, endings):
    prompts = [(LETTERS + " ") * 4 + joint + rest for rest in rests]
    encoder = QueryEncoder(any_tokenizer, encoder_decoder=False)
    for prompt, query in zip(prompts, encoder.encode(prompts, prompts, [endings] * len(prompts)), strict=True):
        context = any_tokenizer.encode(prompt.rstrip())
        assert query.context.tolist() == context
        assert query.continuations == [any_tokenizer.encode(prompt + ending)[len(context) :] for ending in endings]


def test_a_tokenizer_that_seams_would_break_is_tokenised_whole():
    tokenizer = make_tokenizer()
    own = tokenizer.encode
    tokenizer.encode = lambda text, **how: own(text.upper() if text.endswith("!") else text, **how)
    prompts = [LETTERS * 4 + f" number {i}!" for i in range(6)]
    encoder = QueryEncoder(tokenizer, encoder_decoder=False)
    assert [ids.tolist() for ids in encoder.tokens.contexts(prompts)] == [tokenizer.encode(p) for p in prompts]
    assert not encoder.tokens.uses_seams


@pytest.mark.parametrize("encoder_decoder", [False, True])
def test_a_closing_token_ends_only_an_encoders_input(encoder_decoder):
    tokenizer = make_tokenizer(template="<s> $A </s>")
    prompts = [LETTERS * 4 + f" number {i}" for i in range(6)]
    encoder = QueryEncoder(tokenizer, encoder_decoder=encoder_decoder)
    for prompt, query in zip(prompts, encoder.encode(prompts, prompts, [[" A"]] * 6), strict=True):
        assert query.context.tolist() == tokenizer.encode(prompt)[: None if encoder_decoder else -1]
        assert query.continuations == [tokenizer.encode(" A", add_special_tokens=False)]
    assert bool(encoder.cautions()) != encoder_decoder


def chat(template, **arguments):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return ChatTemplate(tokenizer, arguments)


@pytest.mark.parametrize("template", [CHAT, CHAT.removeprefix("{{ bos_token }}")])
def test_chat_has_exactly_one_bos(tokenizer, template):
    text = chat(template).render("Header", [("One?", "B")], "Two?")
    (query,) = QueryEncoder(tokenizer, encoder_decoder=False).encode([""], [text], [["A"]])
    assert (
        tokenizer.decode(query.context)
        == "<s>[system]\nHeader</s>\n[user]\nOne?</s>\n[assistant]\nB</s>\n[user]\nTwo?</s>\n[assistant]"
    )


def test_chat_without_a_system_role():
    template = chat("{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHAT)
    assert template.render("Header", [], "Two?") == "<s>[user]\nTwo?</s>\n[assistant]\n"
    assert "no system role" in template.cautions()[0]


def test_chat_date_is_fixed():
    template = chat("{{ strftime_now('%d %b %Y') }}" + CHAT)
    assert template.render("", [], "").startswith("26 Jul 2024") and template.date == "2024-07-26"
    assert chat(CHAT).date is None


def test_thinking_templates_earn_a_warning_until_switched_off():
    switchable = CHAT + "{% if enable_thinking is false %}<think></think>{% endif %}"
    assert "enable_thinking" in chat(switchable).cautions()[0]
    assert "thinking template" in chat(CHAT + "<think>").cautions()[0]
    assert chat(switchable, enable_thinking=False).cautions() == chat(CHAT).cautions() == []


def test_chat_needs_a_template():
    with pytest.raises(ModelError, match="needs a chat template"):
        chat(None)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("red", 1), ("The RED one", 0), ("-1", 3), ("1", 2), ("", 0), ("(c)", 2), ("(z) red", 1)],
)
def test_nearest_choice(answer, expected):
    assert nearest_choice(answer, ["the red one", "red", "1", "-1"]) == expected
