"""What `compare` and `perplexity` share: the form of their table, and limits that set the exit status."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mmlu_fast.terminal import printable

Gates = Mapping[str, tuple[str, str]]  # by the argument of `failures`: its unit, and when it fails


def add_gate_flags(parser: argparse.ArgumentParser, gates: Gates) -> None:
    for limit, (unit, condition) in gates.items():
        parser.add_argument(
            f"--fail-if-{limit.replace('_', '-')}",
            type=partial(_limit, unit),
            metavar=unit.split()[-1].upper(),
            help=f"exit with status 1 if {condition}",
        )


def add_format_flags(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON in place of text")
    formats.add_argument("--markdown", action="store_true", help="print Markdown, as for a model card")


def limits_of(args: argparse.Namespace, gates: Gates) -> dict[str, Any]:
    """The keyword arguments of `failures`."""
    return {limit: getattr(args, f"fail_if_{limit}") for limit in gates}


def exit_status(failures: Sequence[str]) -> int:
    """Having printed them."""
    for failure in failures:
        print(f"mmlu-fast: {printable(failure)}", file=sys.stderr)
    return 1 if failures else 0


def _limit(unit: str, text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected 0 or more {unit}, such as 0.5, not {text!r}")
