import shutil
from pathlib import Path

import pytest
import torch
import transformers

from mmlu_fast import evaluate, score
from mmlu_fast.data import load_questions
from mmlu_fast.errors import ModelError
from mmlu_fast.prompts.protocols import PROTOCOLS
from tests.prompts.test_prompts import chat, warnings_of
from tests.tiny import CHAT, QUICK, assert_scores, logprobs_of, make_model, own_logprob

PARTS = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
CONVERSATION = "Header", [("One?", "B")], "Two?"


@pytest.mark.parametrize(
    "content", [PARTS, "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}"]
)
def test_a_template_that_reads_only_parts_is_given_parts(content):
    assert chat(CHAT.replace("{{ m.content }}", content)).render(*CONVERSATION) == chat(CHAT).render(*CONVERSATION)


def test_a_template_that_loses_text_is_noticed():
    with pytest.raises(ModelError, match="leaves out the messages' text"):
        chat(CHAT.replace("{{ m.content }}", "{{ m.text }}"))
    assert "no system role" in warnings_of(chat(CHAT.replace("in messages", "in messages if m.role != 'system'")))[0]


def test_a_protocols_own_header_is_not_lost_with_the_system_role(llama, tokenizer, monkeypatch):
    def scores(**definition):
        return logprobs_of(evaluate(llama, tokenizer, chat=True, protocol=definition, **QUICK | {"shots": 0}))

    monkeypatch.setattr(tokenizer, "chat_template", CHAT.replace("in messages", "in messages if m.role != 'system'"))
    with_header = scores(header="Give a letter.", question="{{ question }}")
    torch.testing.assert_close(with_header, scores(question="Give a letter.\n\n{{ question }}"))


def test_a_mistral_common_tokenizer_formats_the_chat_itself(tmp_path):
    package = Path(pytest.importorskip("mistral_common").__file__).parent
    shutil.copy(package / "data" / "mistral_instruct_tokenizer_241114.model.v7", tmp_path / "tokenizer.model.v7")
    tokenizer = transformers.MistralCommonBackend(tmp_path / "tokenizer.model.v7")
    model, protocol, rows = make_model("llama", vocab_size=len(tokenizer)), PROTOCOLS["lm-eval"], []
    data = load_questions("sample", subjects=QUICK["subjects"], limit=4)
    for question in data.questions:
        asked, answered, _ = protocol.turn(data.examples[question.subject][0])
        said = [protocol.heading(question.subject), asked, answered, protocol.asked(question)]
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
        with torch.no_grad():
            logits = model(torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])).logits
        rows.append(logits[0, -1].log_softmax(0)[tokenizer.convert_tokens_to_ids(["▁A", "▁B", "▁C", "▁D"])])
    assert_scores(evaluate(model, tokenizer, chat=True, **QUICK | {"shots": 1}), torch.stack(rows))


def test_a_token_that_spans_the_join_is_scored_and_warned_of(llama, tokenizer):
    swallowed, partly = ("The follow", "ing"), ("The follow", "ing are")
    before, alone = tokenizer.encode(swallowed[0]), tokenizer.encode("ing", add_special_tokens=False)
    assert len(tokenizer.encode("".join(swallowed))) <= len(before)
    partly = (partly[0], partly[1] + " multiple choice questions")
    with pytest.warns(UserWarning, match="one token spans"):
        found = score(llama, tokenizer, [swallowed, partly])
    with torch.no_grad():
        table = llama(torch.tensor([before + alone])).logits[0, len(before) - 1 :].log_softmax(1)
    assert found[0].logprob == pytest.approx(float(table[range(len(alone)), alone].sum()), abs=1e-4)
    assert found[1].logprob == pytest.approx(own_logprob(llama, tokenizer, *partly)[0], abs=1e-4)
