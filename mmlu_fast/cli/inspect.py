"""`mmlu-fast prompt` and `mmlu-fast plan`: what a run would do, with no weights read."""

import argparse
import json
import math
from datetime import timedelta
from typing import Any

from mmlu_fast.cli.flags import ENGINE, MODEL, Flags, add_flags, add_task_flags, task_arguments, values
from mmlu_fast.errors import UsageError
from mmlu_fast.scorers.server.address import is_url
from mmlu_fast.terminal import printable

RATES: Flags = {
    "tflops": {
        "type": float,
        "metavar": "X",
        "help": "the device's matmul rate (default: as doctor measured it)",
    },
    "read_rate": {"metavar": "SIZE", "help": "a second, from the disk or the hub, such as 2GB"},
    "bus_rate": {"metavar": "SIZE", "help": "a second, from host memory to the GPU"},
}


def add_commands(commands: Any) -> None:
    about = "show a question's exact prompt and the tokens scored"
    prompt = commands.add_parser("prompt", help=about, description=about)
    prompt.add_argument("subject", metavar="SUBJECT")
    prompt.add_argument("row", metavar="ROW", type=int, help="from 0")
    prompt.add_argument("--model", help="whose tokenizer and length limit to use; without one, only text is shown")
    prompt.add_argument("--whole", action="store_true", help="also print the protocol, in the form of its file")
    prompt.set_defaults(handler=_prompt)

    about = "show the path, memory, work and least time of a run, with no weights read"
    plan = commands.add_parser("plan", help=about, description=about)
    plan.add_argument("model", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    add_flags(plan, "device and memory", ENGINE)
    add_flags(plan, "rates, for the time", RATES)
    plan.set_defaults(handler=_plan)
    for parser in (prompt, plan):
        parser.add_argument("--json", action="store_true", help="print JSON")
        add_task_flags(parser)


def _prompt(args: argparse.Namespace) -> None:
    from mmlu_fast.engine import Engine, ModelHandle
    from mmlu_fast.evaluation.preview import preview_prompt
    from mmlu_fast.evaluation.task import TaskOptions
    from mmlu_fast.scorers.local import LocalScorer

    options = TaskOptions.of(**task_arguments(args) | {"subjects": [args.subject]})
    is_local = args.model and not is_url(args.model)
    scorer = LocalScorer(Engine(ModelHandle(args.model, **values(args, MODEL)))) if is_local else None
    facts = preview_prompt(options, args.row, scorer)
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    print(printable(facts["prompt"], keep="\n\t"), end="\n\n---\n")
    if scorer:
        cut = f", after losing the first {facts['tokens_cut']}" if facts["tokens_cut"] else ""
        print(f"{len(facts['token_ids'])} tokens{cut}")
    for choice in facts["scored"]:
        print("scored:", repr(choice["text"]), *([choice["token_ids"], choice["tokens"]] if scorer else []))
    if not facts["scored"]:
        print("The answer is generated.")
    if not scorer:
        print("Pass --model to see the tokens.")
    if args.whole:
        print("\n---")
        for key, value in facts["protocol"].items():
            if value is not None:
                print(f"{key} = {printable(json.dumps(value, ensure_ascii=False))}")


def _plan(args: argparse.Namespace) -> None:
    from mmlu_fast.benchmark.rates import Rates
    from mmlu_fast.engine import Engine, EngineOptions, ModelHandle
    from mmlu_fast.evaluation.preview import preview_run
    from mmlu_fast.evaluation.task import Task, TaskOptions
    from mmlu_fast.scorers.local import LocalScorer

    if is_url(args.model):
        raise UsageError("plan is for a model that runs here, not for a server")
    options = TaskOptions.of(**task_arguments(args))
    data = options.load()
    rates = Rates.of(**values(args, RATES))
    how = EngineOptions(**values(args, ENGINE), only_planned=True)
    scorer = LocalScorer(Engine(ModelHandle(args.model, **values(args, MODEL)), how))
    facts = preview_run(Task(options, data, scorer), scorer)
    facts |= rates.least_time(facts, scorer.engine.device)
    if args.json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        label = name.removesuffix("_bytes").replace("seconds", "time").replace("_", " ")
        print(f"{label:<22}{printable(_shown(name, value))}")
    if "least_seconds" not in facts:
        print("For a time, give --tflops, or run `mmlu-fast doctor` on that device and dtype.")


def _shown(name: str, value: Any) -> str:
    from mmlu_fast.engine.runtime.sizes import format_size

    if name.endswith("_bytes"):
        return format_size(value)
    if name.endswith("_seconds"):
        return str(timedelta(seconds=math.ceil(value)))
    return f"{value:.3g}" if name == "flop" else f"{value:,}" if type(value) is int else str(value)
