import json
from dataclasses import replace

import pytest
import torch

from mmlu_fast import evaluate, load_result
from mmlu_fast.cli import main
from mmlu_fast.data import Question, load_questions
from mmlu_fast.errors import ResultError, UsageError
from mmlu_fast.prompts.named_label import named_label
from mmlu_fast.prompts.protocols import find_protocol
from mmlu_fast.queries import Answer
from tests.tiny import QUICK, assert_scores, logprobs_of, own_logprobs

SHOT = Question("fine_arts", 0, "One?", ("a", "b"), 1)
ASKED = Question("fine_arts", 1, "Two {{ 7 * 7 }}?", ("c", "d", "e"), 0)
FILE = '''\
system = "Sei genau."
header = "Thema: {{ subject | title }}\\n\\n"
labels = "{{ number }}"
question = """
Frage: {{ question }}
{% for label, choice in options %}({{ label }}) {{ choice }}
{% endfor %}"""
assistant_start = "Lösung: ("
delimiter = ""
reply = "{{ label }}) {{ choice }}"
'''
TEXT = "Sei genau.\n\nThema: Fine Arts\n\nFrage: One?\n(1) a\n(2) b\nLösung: (2) b\n\n"
TEXT += "Frage: Two {{ 7 * 7 }}?\n(1) c\n(2) d\n(3) e\nLösung: ("

GENERATED = 'question = "{{ question }}"\nanswer = "generated"\n'
FORMULAS = [r"A = 3 \times 4", r"C \approx 12", "A_1", "C^2", "A + D", "A - 1", r"\mathbf{A} \subset X", "F(x)", "A'"]
FORMULAS += ["C > 0", r"\text{A} = 3", r"C\,\sqrt{2}"]
BOXED_CHOICES = ["C", "(C)", " C ", "C. 12", r"\text{(C) } 12", r"\textbf{C}\ \text{milk}", "C: x = 3", "C - milk"]


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "mine.toml").write_text(FILE, encoding="utf-8")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_gives_its_prompt_to_the_byte(file, encoding, newline):
    file.write_text(FILE, encoding=encoding, newline=newline)
    protocol = find_protocol(file)
    assert protocol.prompt(ASKED, [protocol.turn(SHOT)]) == TEXT


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 8)])
def test_a_file_in_another_encoding_is_named(file, encoding, line):
    file.write_text(FILE, encoding=encoding)
    with pytest.raises(UsageError, match=rf"mine.toml, line {line}: .* Save the file as UTF-8"):
        find_protocol(file)


def test_the_result_holds_all_that_is_needed_to_run_it_again(llama, tokenizer, file, tmp_path):
    evaluate(llama, tokenizer, protocol=file, output=tmp_path / "run", **QUICK)
    result = load_result(tmp_path / "run")
    again = evaluate(llama, tokenizer, protocol=result.settings.definition, **QUICK)
    assert result.settings.protocol == "mine.toml" and torch.equal(logprobs_of(again), logprobs_of(result))
    file.write_text(FILE.replace("genau", "kurz"), encoding="utf-8")
    with pytest.raises(ResultError, match=r"differs in protocol \(its system\)"):
        evaluate(llama, tokenizer, protocol=file, output=tmp_path / "run", **QUICK)


def test_a_built_in_protocol_is_shown_as_a_file_that_gives_its_scores(llama, tokenizer, file, capsys):
    assert main(["prompt", "anatomy", "0", "--data", "sample", "--whole"]) == 0
    file.write_text(capsys.readouterr().out.rpartition("---\n")[2])
    assert_scores(evaluate(llama, tokenizer, protocol=str(file), **QUICK), own_logprobs(llama, tokenizer))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("{% endfor %}", "{% endfr %}", "line 7, question: .*endfr"),
        ("Frage: {{ question }}", "Frage:\\n\\n{{ qestion }}", "line 5, question: there is no 'qestion' here"),
        ("{{ choice }}\n{%", "{{ choices[9] }}\n{%", "line 6, question: .* for row . of "),
        ("{{ subject | title }}", "{{ subject.__class__.__mro__ }}", "line 2, header: .*unsafe"),
        ("{{ subject | title }}", "{% include 'mine.toml' %}", "line 2, header: no loader"),
        ("| title", "| titel", "line 2, header: .*titel"),
        ("header =", "heder =", "line 2, heder: no such key. Did you mean 'header'"),
        ('"{{ number }}"', '["x", "y"]', "line 3, labels: a question has 4 choices"),
        ('"{{ number }}"', '"{ number }"', "line 3, labels: .*different labels"),
        ('delimiter = ""', "delimiter = 1", "line 9, delimiter: it must be text"),
        ('delimiter = ""', 'pattern = "(.)"', 'line 9, pattern: this needs answer = "generated"'),
        ('delimiter = ""', 'delimiter = "', "not a protocol in TOML.*line 9"),
    ],
)
def test_a_broken_file_is_named_with_its_line_before_any_model_loads(file, old, new, complaint):
    file.write_text(FILE.replace(old, new), encoding="utf-8")
    with pytest.raises(UsageError, match=f"mine.toml.* {complaint}"):
        evaluate("no/such-model", protocol=file, **QUICK)


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "100,000 steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "100,000 steps"),
        ("{{ 9**(9**9) }}", "1,024 bits"),
        ("{{ question * 300000 }}", "characters"),
        ("{{ 10**10 * 'x' }}", "characters"),
        ("{% for a in range(9999) %}{{ question }}{% endfor %}", "characters"),
        ("{% set x %}{% for a in range(9999) %}{{ question }}{% endfor %}{% endset %}", "characters"),
        ("{% set n = namespace(x='x') %}{% for a in range(99) %}{% set n.x = n.x ~ n.x %}{% endfor %}", "characters"),
        ("{% set n = namespace(x='x') %}{% for a in range(99) %}{% set n.x = [n.x, n.x] %}{% endfor %}", "characters"),
        ("{{ 'x' | center(100000000000) }}", "characters"),
        ("{{ question.ljust(100000000000) }}", "characters"),
        ("{{ '%100000000000s' % 1 }}", "characters"),
        ("{{ '{:>100000000000}'.format(1) }}", "characters"),
        ("{{ ('x' * 99999) | replace('x', 'y' * 99999) }}", "characters"),
        ("{{ ('x' * 99999).join('y' * 99999) }}", "characters"),
        pytest.param("{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}", "nested too deeply", id="brackets"),
        pytest.param("{% for a in choices %}" * 25 + "{% endfor %}" * 25, "nested too deeply", id="blocks"),
    ],
)
def test_a_template_that_loops_or_grows_stops_at_a_stated_limit(template, complaint):
    with pytest.raises(UsageError, match=f"question, line 1: .*{complaint}"):
        evaluate("no/such-model", protocol={"question": "{{ question }}" + template}, **QUICK)


def test_the_limits_leave_room_for_a_long_question_and_for_all_of_jinja():
    long = replace(ASKED, text="word " * 100_000)
    assert find_protocol("lm-eval").item(long).startswith(long.text.strip())
    loop = "{% for x, y in options %}{{ loop.revindex * 2 }}{{ '%s=%2s' % (x, y) }}{{ ';' if not loop.last }}"
    template = loop + "{% endfor %}{{ choices | map('upper') | join('-' * 2) ~ '{}!'.format([1, 2] | sum) }}"
    assert find_protocol({"question": template}).asked(ASKED) == "6A= c;4B= d;2C= eC--D--E3!"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('question = "Hello"', "line 1, question: it uses none of question, choices and options"),
        pytest.param("question = " + "[" * 5000 + "]" * 5000, "nests lists", id="nested"),
        (GENERATED + "pattern = '(a{99999999999999999999})'", "line 3, pattern: .*100,000 repeats"),
        (GENERATED + "pattern = '((?:a{9999}){9999})'", "line 3, pattern: .*100,000 repeats"),
        (GENERATED + r"pattern = '(\w+\s?)+\1\d'", "line 3, pattern: .*takes more than"),
    ],
)
def test_a_file_that_cannot_work_is_refused_at_once(file, text, complaint):
    file.write_text(text)
    with pytest.raises(UsageError, match=complaint):
        find_protocol(file)


def test_a_reply_that_repeats_itself_is_read():
    for repeated in ("\\boxed{", "answer is ", " ", "*"):
        assert named_label("A. " + repeated * 50_000 + "\nAnswer: C", "ABCD") == 2


def test_there_may_be_as_many_shots_as_the_data_has(tmp_path, capsys):
    shot = load_questions("sample").examples["anatomy"][0]
    shots = [replace(shot, text=f"Shot {n}?") for n in range(8)]
    rows = [{"question": q.text, "choices": q.choices, "answer": "ABCD"[q.answer]} for q in shots]
    (tmp_path / "shots.json").write_text(json.dumps(rows))
    flags = ["--data", "sample", "--shots-data", str(tmp_path / "shots.json"), "--shots", "7"]
    assert main(["prompt", "anatomy", "0", *flags]) == 0
    assert capsys.readouterr().out.count("Shot ") == 7


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So.\nAnswer: C", "C"),
        ("**Answer:** (B) the femur", "B"),
        ("**Answer**: **D**.", "D"),
        ("ANSWER: $C$", "C"),
        ("The answer is A. Wait, no: the final answer is **D**", "D"),
        ("The correct answer is option B, since it is.", "B"),
        ("The answer is A because it is.", "A"),
        ("The answer is:\n\nC. milk", "C"),
        (r"So $\boxed{\text{B}}$", "B"),
        (r"Answer: \(\boxed{J}\)", "J"),
        *(("Answer: B\n\nAs a check, \\boxed{" + formula + "}", "B") for formula in FORMULAS),
        *((rf"Answer: \boxed{{{formula}}}", None) for formula in FORMULAS),
        *((rf"Answer: A? No: \boxed{{{box}}} = 12", "C") for box in BOXED_CHOICES),
        ("Answer: B. So the answer is A = 12", "B"),
        ("Answer: B - the femur", "B"),
        ("<seed:think>Answer: A</seed:think>B", "B"),
        ("<|START_THINKING|>Answer: A", None),
        ("Answer: <B>", "B"),
        ("Answer: B, A being wrong", "B"),
        ("The answer is A given that it is.", "A"),
        *((text, None) for text in ["Answer: A Roman emperor", "A. red is wrong; B is right", "Answer: B (or C)"]),
        (" B", "B"),
        ("(C) milk", "C"),
        ("A. honey", "A"),
        ("<think>Answer: A</think>B", "B"),
        ("Answer: A</think>Answer: C", "C"),
        ("<|channel|>analysis<|message|>Answer: A<|end|><|channel|>final<|message|>Answer: D", "D"),
        *((text, None) for text in ["", "A bee makes it.", "Answer: A bee makes it", "The answer is a bee"]),
        *((text, None) for text in ["Answer: I think not", "Answer: I'm unsure", "Answer: Bees", "Answer: Z"]),
        *((text, None) for text in ["Answer: A or B", "Answer: (A) and (C)", "Answer: A, B, C", "Answer: A/B"]),
        *((text, None) for text in ["<think>Answer: A", "<think>Answer: A</think>Who knows", "Answer: <letter>"]),
        *((text, None) for text in ["A. wrong\nB. right", "Answer: B-cells", "Answer: D.C."]),
    ],
)
def test_the_label_that_a_text_names(text, expected):
    assert named_label(text, "ABCDEFGHIJ") == (expected and "ABCDEFGHIJ".index(expected))


def test_a_pattern_reads_other_languages():
    found = [
        named_label(text, ["1", "2"], r"Lösung: (\d)") for text in ("Lösung: 1, nein, Lösung: 2", "Lösung: 3", "1")
    ]
    assert found == [1, None, None]


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("Answer:", " B, since it is.", 1),
        ("The answer is", "B\nIt is.", 1),
        ("I pick", " C", 2),
        ("<think>", "Answer: B", None),
    ],
)
def test_a_text_is_read_with_the_start_that_it_was_given(start, text, expected):
    protocol = find_protocol({"question": "{{ question }}", "answer": "generated", "assistant_start": start})
    assert protocol.read(ASKED, Answer(0, None, None, text))["prediction"] == expected
