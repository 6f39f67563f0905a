"""The flags that several commands share: `evaluate`'s arguments, by the same names."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from mmlu_fast.cli.data_flags import add_data_flags, data_arguments
from mmlu_fast.errors import UsageError
from mmlu_fast.scorers.server.address import Server, is_url

Flags = dict[str, dict[str, Any]]


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object such as '{{"enable_thinking": false}}'""")
    return value


PROMPTS: Flags = {
    "shots": {"type": int, "metavar": "N", "help": "(default: 5, or 0 where the protocol or the data has none)"},
    "protocol": {
        "default": "lm-eval",
        "help": "lm-eval (the default), original, continuation, unifiedqa, cot or a file",
    },
    "system_prompt": {"metavar": "TEXT", "help": "comes before the header, in place of the protocol's own"},
    "max_new_tokens": {"type": int, "metavar": "N", "help": "the most that are generated for an answer"},
    "chat": {"action": "store_true", "help": "use the tokenizer's chat template"},
    "chat_as_is": {"action": "store_true", "help": "the same, but as lm-eval does: thinking is not turned off"},
    "chat_template_args": {"type": _json_object, "metavar": "JSON", "help": "the template's own switches"},
    "max_length": {"type": int, "metavar": "N", "help": "the most tokens in a prompt"},
    "logprobs": {
        "action": argparse.BooleanOptionalAction,
        "default": True,
        "help": "also score the choices over the whole vocabulary",
    },
    "permute": {"action": "store_true", "help": "also score every rotation of the choices"},
}
MODEL: Flags = {
    "tokenizer": {"metavar": "NAME", "help": "a hub name or folder (default: the model's own)"},
    "auto_tokenizer": {
        "action": "store_true",
        "help": "load it as AutoTokenizer and lm-eval do, even where its tokenizer.json differs",
    },
    "revision": {"help": "a hub model's commit, tag or branch"},
    "trust_remote_code": {"action": "store_true", "help": "run the model's own code from its repository"},
    "download": {
        "action": argparse.BooleanOptionalAction,
        "default": True,
        "help": "without it, a hub model's weights are read as they are needed, and none is kept on disk",
    },
}
ENGINE: Flags = {
    "device": {"default": "auto", "help": "such as cpu or cuda:1 (default: a GPU if there is one)"},
    "dtype": {
        "default": "auto",
        "help": "float32, float16 or bfloat16 (default: the model's own; float32 on a CPU)",
    },
    "max_memory": {"metavar": "SIZE", "help": "all that may be held on the device, such as 8GiB"},
    "max_host_memory": {"metavar": "SIZE", "help": "for the states that wait between streamed layers"},
    "path": {"default": "auto", "help": "the fastest of fused, tree, cached and plain that may be taken"},
    "pack_tokens": {"type": int, "metavar": "N", "help": "how many tokens go through a layer together"},
    "trust_hooks": {"action": "store_true", "help": "take a fast path even if other code has patched the model"},
}
SERVER: Flags = {
    "served_model": {"metavar": "NAME", "help": "its name there (default: the only one that the server lists)"},
    "api_key": {
        "metavar": "KEY",
        "help": "(default: MMLU_FAST_API_KEY, or for OpenAI's host OPENAI_API_KEY; a process list shows neither)",
    },
    "proxy": {"metavar": "URL", "help": "an HTTP proxy to go through (default: none, whatever the environment says)"},
    "concurrency": {"type": int, "metavar": "N", "help": "how many requests are open at once (default: 8)"},
    "timeout": {"type": float, "metavar": "SECONDS", "help": "for each attempt at a request (default: 600)"},
    "retries": {"type": int, "metavar": "N", "help": "further attempts at a request that fails (default: 6)"},
}
RUN: Flags = {
    "reference": {"metavar": "MODEL", "help": "also give each question's KL from that model, over the vocabulary"},
    "output": {"metavar": "FOLDER", "help": "save the result there; an unfinished run resumes from it"},
    "progress": {"action": argparse.BooleanOptionalAction, "default": True, "help": "show a progress bar"},
    "distributed": {
        "action": argparse.BooleanOptionalAction,
        "help": "share the work under torchrun (the default)",
    },
}


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, details in flags.items():
        group.add_argument("--" + name.replace("_", "-"), **details)


def add_task_flags(parser: argparse.ArgumentParser, prompts: Flags = PROMPTS) -> None:
    add_flags(parser, "prompts", prompts)
    add_flags(parser, "model", MODEL)
    add_data_flags(parser)


def values(args: argparse.Namespace, *groups: Flags) -> dict[str, Any]:
    return {name: getattr(args, name) for flags in groups for name in flags}


def with_servers(models: Sequence[str], args: argparse.Namespace) -> list[Any]:
    """Each URL becomes a Server with the flags for one."""
    given = {name: value for name, value in values(args, SERVER).items() if value is not None}
    if given and not any(map(is_url, models)):
        raise UsageError(f"--{min(given).replace('_', '-')} is for a server, whose URL starts with http:// or https://")
    name = given.pop("served_model", None)
    return [Server(model, name, **given) if is_url(model) else model for model in models]


def task_arguments(args: argparse.Namespace) -> dict[str, Any]:
    prompts = values(args, PROMPTS)
    if prompts.pop("chat_as_is"):
        prompts["chat"] = "as-is"
    return prompts | data_arguments(args)
