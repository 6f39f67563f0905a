"""`mmlu-fast run`"""

import argparse
from typing import Any

from mmlu_fast.cli.flags import (
    ENGINE,
    MODEL,
    RUN,
    SERVER,
    add_flags,
    add_task_flags,
    task_arguments,
    values,
    with_servers,
)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("run", help="evaluate a model", description="Evaluate a model.")
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder, a GGUF file or a server's URL")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON, not as a table")
    parser.add_argument("--name", help="what results and reports call the model")
    add_flags(parser, "run", RUN)
    add_flags(parser, "device and memory", ENGINE)
    add_flags(parser, "a server", SERVER)
    add_task_flags(parser)
    parser.set_defaults(handler=_run, resumes=True)


def _run(args: argparse.Namespace) -> None:
    from mmlu_fast.evaluation.evaluate import evaluate
    from mmlu_fast.evaluation.ranks import launched_ranks
    from mmlu_fast.results.storage import record_to_json

    (model,) = with_servers([args.model], args)
    result = evaluate(model, name=args.name, **task_arguments(args), **values(args, MODEL, ENGINE, RUN))
    if args.distributed is False or launched_ranks()[0] == 0:
        print(record_to_json(result) if args.json else result)
