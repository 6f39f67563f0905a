"""`mmlu-fast lm-eval`"""

import argparse
import importlib
import sys
from typing import Any


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("lm-eval", help="run lm-eval, with all its flags, on our engine")
    parser.set_defaults(handler=_lm_eval)


def _lm_eval(args: argparse.Namespace) -> None:
    importlib.import_module("mmlu_fast.integrations.lm_eval")  # registers the back end
    from lm_eval.__main__ import cli_evaluate

    words = args.passed_on
    runs = bool(words) and words[0] not in ("ls", "validate", "-h", "--help")
    names_model = any(word.partition("=")[0] in ("--model", "-M") for word in words)
    own, sys.argv = (
        sys.argv,
        ["lm-eval", *words, *(["--model", "mmlu_fast"] if runs and not names_model else [])],
    )
    try:
        cli_evaluate()
    finally:
        sys.argv = own
