"""The `mmlu-fast` command.

Each module named in `_COMMANDS` has `add_commands(commands)`, which adds its parsers and sets `handler`
on them. Those modules import nothing heavy until a handler runs, so that `--help` is instant.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from mmlu_fast import __version__
from mmlu_fast.errors import MMLUFastError, MMLUFastWarning
from mmlu_fast.terminal import printable

_COMMANDS = ("run", "inspect", "sweep", "perplexity", "analyse", "bench", "doctor", "lm_eval")
_WITHOUT_TORCH = ("mmlu_fast.cli.analyse",)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mmlu-fast", description="Evaluate language models on MMLU.")
    parser.add_argument("--version", action="version", version=f"mmlu-fast {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"mmlu_fast.cli.{name}").add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 a gate or a kernel's check failed, 2 an error, 130 interrupted."""
    parser = build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    # argparse would claim flags such as --help that are meant for lm-eval.
    own = 1 if words[:1] == ["lm-eval"] else len(words)
    args = parser.parse_args(words[:own], argparse.Namespace(passed_on=words[own:]))
    _announce_imports(args)
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: object) -> None:
            if issubclass(category, MMLUFastWarning):
                _say("warning", message)
            else:
                show_others(message, category, *place)  # type: ignore[arg-type]

        warnings.showwarning = show  # type: ignore[assignment]
        try:
            return args.handler(args) or 0
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (MMLUFastError, OSError) as error:
            _say("error", error)
            return 2
        except KeyboardInterrupt:
            resumable = getattr(args, "output", None) and getattr(args, "resumes", False)
            _say("interrupted", "the same command goes on from here" if resumable else "nothing was saved")
            return 130


def _announce_imports(args: argparse.Namespace) -> None:
    """Importing torch takes seconds, in which a silent command would seem to hang."""
    imports_torch = args.handler.__module__ not in _WITHOUT_TORCH and "torch" not in sys.modules
    # torch cannot be asked for the rank yet, so this reads what torchrun sets.
    is_launched = "MASTER_ADDR" in os.environ and getattr(args, "distributed", None) is not False
    is_first_rank = not is_launched or os.environ.get("RANK", "0") == "0"
    if imports_torch and is_first_rank and getattr(args, "progress", True):
        print("mmlu-fast: importing torch", file=sys.stderr, flush=True)


def _say(kind: str, message: object) -> None:
    print(f"mmlu-fast: {kind}: " + printable(str(message), keep="\n"), file=sys.stderr)
