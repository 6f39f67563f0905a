import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmlu_fast.data import Question
from mmlu_fast.errors import ModelError, recorded_warnings
from mmlu_fast.prompts.chat import ChatTemplate
from mmlu_fast.prompts.encoder import QueryEncoder
from mmlu_fast.prompts.overlap import nearest_choice
from mmlu_fast.prompts.protocols import PROTOCOLS
from mmlu_fast.queries import Prompt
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
    beginning, encoder = (LETTERS + " ") * 4 + joint, QueryEncoder(any_tokenizer, encoder_decoder=False)
    for rest, query in zip(rests, encoded(encoder, beginning, rests, *endings), strict=True):
        context = any_tokenizer.encode((beginning + rest).rstrip())
        assert query.context.tolist() == context
        wholes = [any_tokenizer.encode(beginning + rest + ending) for ending in endings]
        assert query.spans_join == any(whole[: len(context)] != context for whole in wholes)
        for ids, whole in zip(query.continuations, wholes, strict=True):
            assert list(ids) == whole[len(context) :] or (query.spans_join and len(whole) <= len(context))


def encoded(encoder, beginning, rests, *endings):
    return encoder.encode([Prompt(0, "", beginning, rest, endings) for rest in rests])


def test_a_tokenizer_that_seams_would_break_is_tokenised_whole():
    tokenizer = make_tokenizer()
    own = tokenizer.encode
    tokenizer.encode = lambda text, **how: own(text.upper() if text.endswith("!") else text, **how)
    rests, encoder = [f" number {i}!" for i in range(6)], QueryEncoder(tokenizer, encoder_decoder=False)
    contexts = [query.context.tolist() for query in encoded(encoder, LETTERS * 4, rests, " A")]
    assert contexts == [tokenizer.encode(LETTERS * 4 + rest) for rest in rests] and not encoder.tokens.uses_seams


@pytest.mark.parametrize("count", [2, 6])
def test_a_shared_beginning_is_held_once(tokenizer, count):
    rests = [f" number {i}" for i in range(count)]
    queries = encoded(QueryEncoder(tokenizer, encoder_decoder=False), LETTERS * 9, rests, " A")
    assert all(query.beginning is queries[0].beginning and len(query.ending) < 30 for query in queries)


@pytest.mark.parametrize("encoder_decoder", [False, True])
def test_a_closing_token_ends_only_an_encoders_input(encoder_decoder):
    tokenizer, rests = make_tokenizer(template="<s> $A </s>"), [f" number {i}" for i in range(6)]
    encoder = QueryEncoder(tokenizer, encoder_decoder=encoder_decoder)
    for rest, query in zip(rests, encoded(encoder, LETTERS * 4, rests, " A"), strict=True):
        assert query.context.tolist() == tokenizer.encode(LETTERS * 4 + rest)[: None if encoder_decoder else -1]
        assert query.continuations == (tuple(tokenizer.encode(" A", add_special_tokens=False)),)
    assert bool(warnings_of(encoder)) != encoder_decoder


def warnings_of(announcer):
    with recorded_warnings(silent=True) as warned:
        announcer.announce()
    return warned


def chat(template, **arguments):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return ChatTemplate(tokenizer, arguments)


@pytest.mark.parametrize("template", [CHAT, CHAT.removeprefix("{{ bos_token }}")])
def test_chat_has_exactly_one_bos(tokenizer, template):
    text = chat(template).render("Header", [("One?", "B")], "Two?")
    (query,) = encoded(QueryEncoder(tokenizer, encoder_decoder=False), "", [text], "A")
    assert (
        tokenizer.decode(query.context)
        == "<s>[system]\nHeader</s>\n[user]\nOne?</s>\n[assistant]\nB</s>\n[user]\nTwo?</s>\n[assistant]"
    )


def test_chat_without_a_system_role():
    template = chat("{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHAT)
    assert template.render("Header", [], "Two?") == "<s>[user]\nTwo?</s>\n[assistant]\n"
    assert "no system role" in warnings_of(template)[0]


def test_chat_date_is_fixed():
    template = chat("{{ strftime_now('%d %b %Y') }}" + CHAT)
    assert template.render("", [], "").startswith("26 Jul 2024") and template.date == "2024-07-26"
    assert chat(CHAT).date is None


def test_chat_needs_a_template():
    with pytest.raises(ModelError, match="needs a chat template"):
        chat(None)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("red", 1), ("The RED one", 0), ("-1", 3), ("1", 2), ("(c)", 2), ("(z) red", 1)]
    + [(unrelated, None) for unrelated in ("", " ", "banana", "the banana.", "(z)")],
)
def test_nearest_choice(answer, expected):
    assert nearest_choice(answer, ["the red one", "red", "1", "-1"]) == expected
