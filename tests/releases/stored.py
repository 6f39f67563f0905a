"""The runs that each release stored, and how to ask for them again.

Everything in fe309a1/ and 8b21a63/ was written by the release of that name. Never edit it.
"""

import json
import shutil
from pathlib import Path

import transformers

FOLDER = Path(__file__).parent
FIRST, SECOND = FOLDER / "fe309a1", FOLDER / "8b21a63"
COMMON = {"data": "sample", "subjects": ["anatomy", "astronomy"], "limit": 3, "shots": 1, "progress": False}

# The second and the fourth cannot be rotated. Both releases scored their rotations all the same.
WITH_FIXED_CHOICES = [
    {"question": "Which is a bird?", "choices": ["owl", "eel", "ant", "elk"], "answer": "A"},
    {"question": "Which is a metal?", "choices": ["iron", "tin", "lead", "all of the above"], "answer": "D"},
    {"question": "Which is a tree?", "choices": ["fern", "oak", "moss"], "answer": "B"},
    {"question": "Which is even?", "choices": ["two", "four", "A and B", "five"], "answer": "C"},
    {"question": "Which is a planet?", "choices": ["Vega", "Io", "Mars", "Sol"], "answer": "C"},
]
PERMUTED = {"data": WITH_FIXED_CHOICES, "subjects": None, "limit": None, "shots": 0, "permute": True}
# Every answer is A and has a space before it, and the first question is also the first shot.
_MARKED = [{"question": f"Which is {n}?", "choices": [f" {n}", "ten", "none"], "answer": "A"} for n in range(8)]
GIVEN_AWAY = {"data": {"test": _MARKED[:6], "dev": [_MARKED[0], *_MARKED[6:]]}, "subjects": None, "limit": None}

_TURNS = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
PLAIN_TEMPLATE = _TURNS + "{% if add_generation_prompt %}[assistant]\n{% endif %}"
THINKING_TEMPLATE = _TURNS + (
    "{% if add_generation_prompt %}[assistant]\n<think>\n"
    "{% if enable_thinking is defined and not enable_thinking %}\n</think>\n\n{% endif %}{% endif %}"
)
ALWAYS_THINKING_TEMPLATE = _TURNS + "{% if add_generation_prompt %}[assistant]\n<think>\n{% endif %}"
NO_SYSTEM_TEMPLATE = PLAIN_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")

# Release 8b21a63 wrote finished/NAME and unfinished/NAME for each of these. `form` says how the model is given.
RUNS = {
    "by-name": {},
    "loaded": {"form": "loaded"},
    "hooked": {"form": "hooked"},
    "subset": {"limit": None, "subset": 6, "seed": 3},
    "permuted": PERMUTED,
    "chat": {"template": PLAIN_TEMPLATE, "chat": True},
    "dropped-header": {"template": NO_SYSTEM_TEMPLATE, "chat": True},
    "cot": {"protocol": "cot", "max_new_tokens": 8},
    "unifiedqa": {"form": "t5", "protocol": "unifiedqa", "shots": 0},
    "reference": {"reference": FIRST / "model"},
    "permuted-reference": PERMUTED | {"reference": FIRST / "model"},  # stopped while its reference ran
    "server": {"form": "server"},
    "server-permuted": PERMUTED | {"form": "server"},
    "server-cot": {"form": "server", "protocol": "cot", "chat": True},
}
# And these, whose prompts were made under defaults that have changed since.
RUNS_UNDER_OLD_DEFAULTS = {
    "thinking": {"template": THINKING_TEMPLATE, "chat": True},
    "always-thinking": {"template": ALWAYS_THINKING_TEMPLATE, "chat": True},
    "dropped-system-prompt": {"template": NO_SYSTEM_TEMPLATE, "chat": True, "system_prompt": "Be brief."},
    "rebuilt-tokenizer": {"form": "rebuilt-tokenizer"},
    "server-chat": {"form": "server", "chat": True},
    "given-away": GIVEN_AWAY,
}


def arguments_of(run, scratch, url=None):
    """`evaluate`'s arguments for an entry of those tables. A model that needs other files is copied to `scratch`."""
    arguments = COMMON | run
    form, template = arguments.pop("form", "by-name"), arguments.pop("template", None)
    if form == "server":
        return arguments | {"model": url}
    model = SECOND / "model"
    if form == "t5":
        model, arguments["tokenizer"] = SECOND / "t5", model
    if template or form == "rebuilt-tokenizer":
        model = shutil.copytree(model, scratch / "model")
    if template:
        (model / "chat_template.jinja").write_text(template)
    if form == "rebuilt-tokenizer":
        _add_a_rule_that_autotokenizer_drops(model)
    if form in ("loaded", "hooked"):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    if form == "hooked":
        model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    return arguments | {"model": model, "device": "cpu"}


def _add_a_rule_that_autotokenizer_drops(folder):
    """As in SmolLM2: GPT2Tokenizer builds its own pre-tokenizer, whatever tokenizer.json says."""
    rules = json.loads((folder / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"String": "e"}, "behavior": "Isolated", "invert": False}
    rules["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, rules["pre_tokenizer"]]}
    (folder / "tokenizer.json").write_text(json.dumps(rules))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"}))
