"""`mmlu-fast sweep`"""

import argparse
from typing import Any

from mmlu_fast.cli.flags import (
    ENGINE,
    MODEL,
    PROMPTS,
    RUN,
    SERVER,
    add_flags,
    add_task_flags,
    task_arguments,
    values,
    with_servers,
)


def add_commands(commands: Any) -> None:
    about = "evaluate several models at several numbers of shots"
    parser = commands.add_parser("sweep", help=about, description=f"{about.capitalize()}, loading each once.")
    parser.add_argument(
        "models",
        metavar="MODEL",
        nargs="+",
        help="hub names, folders, GGUF files, servers' URLs, or a Trainer's folder of checkpoints",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list of the results, not tables")
    parser.add_argument("--name", action="append", help="what results and reports call a model; once for each")
    parser.add_argument("--revisions", metavar="A,B", default="", help="a hub model's, or patterns such as 'step*000'")
    add_flags(parser, "run", RUN | {"output": {"metavar": "FOLDER", "help": "save each run in a folder under it"}})
    add_flags(parser, "device and memory", ENGINE)
    add_flags(parser, "a server", SERVER)
    shots = {
        "type": _shot_counts,
        "default": "0-5",
        "metavar": "A,B",
        "help": "such as 0,1,5 or 0-5 (the default)",
    }
    add_task_flags(parser, PROMPTS | {"shots": shots})
    parser.set_defaults(handler=_sweep, resumes=True)


def _shot_counts(text: str) -> list[int]:
    try:
        spans = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    except ValueError:
        spans = []
    if not spans or not all(0 <= span[0] <= span[-1] <= 1000 for span in spans):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers of shots, such as 0,1,5 or 0-5")
    return sorted({count for span in spans for count in range(span[0], span[-1] + 1)})


def _sweep(args: argparse.Namespace) -> None:
    from mmlu_fast.analysis.sweep import sweep_table
    from mmlu_fast.engine import EngineOptions
    from mmlu_fast.evaluation.ranks import launched_ranks
    from mmlu_fast.evaluation.sweep import sweep
    from mmlu_fast.evaluation.task import TaskOptions
    from mmlu_fast.results.storage import record_to_json

    options = TaskOptions.of(**task_arguments(args) | {"shots": None})
    engine = EngineOptions(**values(args, ENGINE))
    models, revisions = with_servers(args.models, args), args.revisions.replace(",", " ").split()
    results = sweep(
        models,
        args.shots,
        options,
        engine,
        values(args, MODEL),
        names=args.name,
        revisions=revisions,
        **values(args, RUN),
    )
    if args.distributed is False or launched_ranks()[0] == 0:
        print("[" + ",\n".join(map(record_to_json, results)) + "]" if args.json else sweep_table(results))
