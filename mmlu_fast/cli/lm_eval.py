"""`mmlu-fast lm-eval`"""

import argparse
import importlib
import sys
from typing import Any

from mmlu_fast.errors import UsageError
from mmlu_fast.terminal import printable


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("lm-eval", help="run lm-eval, with all its flags, on our engine")
    parser.set_defaults(handler=_lm_eval)


def _lm_eval(args: argparse.Namespace) -> None:
    importlib.import_module("mmlu_fast.integrations.lm_eval")  # registers the back end
    from lm_eval.__main__ import cli_evaluate

    words = args.passed_on
    runs = bool(words) and words[0] not in ("ls", "validate") and not {"-h", "--help"} & set(words)
    our_argv, sys.argv = sys.argv, ["lm-eval", *words, *(_back_end(words) if runs else [])]
    try:
        cli_evaluate()
    finally:
        sys.argv = our_argv


def _back_end(words: list[str]) -> list[str]:
    """The flag that puts ours in place of `hf`, whether that is named here, in a config, or not at all."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    parser = argparse.ArgumentParser("mmlu-fast lm-eval", add_help=False, allow_abbrev=False)
    parser.add_argument("--model", "-M")
    parser.add_argument("--config", "-C")
    given = parser.parse_known_args(words)[0]
    try:
        config = EvaluatorConfig.load_yaml_config(given.config) if given.config else {}
    except ValueError as error:
        raise UsageError(f"cannot read {given.config}: {error}") from None
    named = given.model or config.get("model")
    if named in (None, "mmlu_fast"):
        return ["--model", "mmlu_fast"]
    replaced = named in ("hf", "hf-auto", "huggingface") and "mixed_precision_dtype" not in f"{words}{config}"
    how = "on our engine; for lm-eval's own, run `lm-eval`" if replaced else "as it is, without our engine"
    print(printable(f"mmlu-fast: the back end {named} runs {how}"), file=sys.stderr)
    return ["--model", "mmlu_fast"] if replaced else []
