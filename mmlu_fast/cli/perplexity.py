"""`mmlu-fast perplexity`"""

import argparse
import json
from pathlib import Path
from typing import Any

from mmlu_fast.cli.flags import ENGINE, MODEL, RUN, Flags, add_flags, values
from mmlu_fast.cli.gate import add_format_flags, add_gate_flags, exit_status, limits_of
from mmlu_fast.errors import UsageError, import_extra

_TEXT: Flags = {
    "text": {"required": True, "type": Path, "metavar": "FILE", "help": "UTF-8, such as WikiText-2's wiki.test.raw"},
    "context": {"type": int, "default": 512, "metavar": "N", "help": "the tokens in a chunk (default: 512)"},
    "chunks": {"type": int, "metavar": "N", "help": "score only the first so many (default: all)"},
}
_RUN: Flags = RUN | {
    "reference": {"metavar": "BASE", "help": "also give the KL from that model, which runs once for all the others"},
    "output": {"metavar": "FOLDER", "help": "save each model's result in a folder under it, and resume from there"},
    "noise_floor": {
        "action": argparse.BooleanOptionalAction,
        "default": True,
        "help": "also run the reference in another dtype on a few chunks, to show what rounding alone gives",
    },
    "name": {"action": "append", "help": "what the table calls a model; once for each"},
}
_GATES = {
    "worse": ("percent", "a model's perplexity is more than PERCENT above the reference's"),
    "may_be_worse": ("percent", "the 95%% interval of that ratio reaches more than PERCENT above"),
    "changed": ("percent", "more than PERCENT of a model's top tokens differ from the reference's"),
    "kl": ("nats", "a model's mean KL is over NATS"),
}


def add_commands(commands: Any) -> None:
    about = "measure perplexity on a text, and KL from a reference"
    parser = commands.add_parser("perplexity", help=about, description=f"M{about[1:]}, by llama.cpp's method.")
    parser.add_argument("models", metavar="MODEL", nargs="+", help="hub names, folders or GGUF files")
    add_format_flags(parser)
    parser.add_argument("--plot", metavar="FILE", help="also plot KL against size, as .png or .svg")
    add_gate_flags(parser, _GATES)
    add_flags(parser, "text", _TEXT)
    add_flags(parser, "run", _RUN)
    add_flags(parser, "device and memory", ENGINE)
    add_flags(parser, "model", MODEL)
    parser.set_defaults(handler=_perplexity, resumes=True)


def _perplexity(args: argparse.Namespace) -> int:
    _check_before_the_work(args)

    from mmlu_fast.analysis.plots import render
    from mmlu_fast.evaluation.perplexity import perplexity
    from mmlu_fast.evaluation.ranks import launched_ranks
    from mmlu_fast.results.storage import write_atomically

    results = perplexity(args.models, **values(args, _TEXT, _RUN, ENGINE, MODEL))
    if args.distributed is not False and launched_ranks()[0] > 0:
        return 0
    if args.json:
        print(json.dumps(results.to_dict(), indent=2, allow_nan=False))
    else:
        print(results.to_markdown().rstrip() if args.markdown else results)
    if args.plot:
        path = Path(args.plot).expanduser()
        write_atomically(path, render(results.plot(), path.suffix[1:].lower()))
    return exit_status(results.failures(**limits_of(args, _GATES)))


def _check_before_the_work(args: argparse.Namespace) -> None:
    from mmlu_fast.data.text import Text

    flags = [f"--fail-if-{name}" for name, limit in limits_of(args, _GATES).items() if limit is not None]
    if args.plot is not None:
        flags.append("--plot")
        if Path(args.plot).suffix.lower() not in (".png", ".svg") or Path(args.plot).expanduser().is_dir():
            raise UsageError(f"--plot takes the name of a .png or .svg file, not {args.plot!r}")
        import_extra("matplotlib", "analysis")
    if flags and args.reference is None:
        raise UsageError(f"{flags[0].replace('_', '-')} needs --reference, the model to measure from")
    if args.fail_if_may_be_worse is not None:
        import_extra("scipy", "analysis")
    if args.text.is_file() or not args.text.expanduser().exists():  # a pipe can be read only once
        Text(args.text)
