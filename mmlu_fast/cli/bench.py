"""`mmlu-fast bench`"""

import argparse
import json
from dataclasses import asdict
from typing import Any

from mmlu_fast.benchmark.shapes import SHAPES
from mmlu_fast.cli.bench_kernels import KERNEL_FLAGS, bench_kernels
from mmlu_fast.cli.data_flags import add_data_flags, data_arguments
from mmlu_fast.cli.flags import ENGINE, MODEL, PROMPTS, add_flags, values
from mmlu_fast.errors import UsageError, check_count


def add_commands(commands: Any) -> None:
    about = "time an evaluation beside lm-eval and a hand-written KV cache, or the kernels beside their peers"
    parser = commands.add_parser("bench", help=about, description=about)
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a hub name or a folder")
    parser.add_argument(
        "--kernels",
        action="store_true",
        help="time the heads and tree attention in place of an evaluation, at the sizes in MODEL's config or of a "
        "--shape (default: 8b on a GPU, else 135m)",
    )
    parser.add_argument(
        "--shape",
        choices=SHAPES,
        help="random weights in this shape, in place of MODEL. Nothing is downloaded: without --data, the "
        "questions are random words in MMLU's numbers and lengths",
    )
    parser.add_argument("--layers", type=int, metavar="N", help="of the shape (default: all)")
    parser.add_argument(
        "--lm-eval-every",
        type=int,
        default=16,
        metavar="N",
        help="time lm-eval on one question in N and scale by tokens (default: 16)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_flags(parser, "model", MODEL | {name: (ENGINE | PROMPTS)[name] for name in ("device", "dtype", "shots")})
    add_flags(parser, "with --kernels", KERNEL_FLAGS)
    add_data_flags(parser)
    parser.set_defaults(handler=lambda args: _bench(parser, args), data=None)


def _bench(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    for_evaluation = ["layers", "lm_eval_every", "shots", "tokenizer", "auto_tokenizer", *data_arguments(args)]
    for name in for_evaluation if args.kernels else KERNEL_FLAGS:
        if getattr(args, name) != parser.get_default(name):
            fault = "has no meaning with" if args.kernels else "needs"
            raise UsageError(f"--{name.replace('_', '-')} {fault} --kernels")
    if args.kernels:
        bench_kernels(args)
    else:
        _bench_evaluation(args)


def _bench_evaluation(args: argparse.Namespace) -> None:
    if bool(args.model) == bool(args.shape):
        raise UsageError("give either a MODEL or a --shape")
    check_count("--lm-eval-every", args.lm_eval_every)
    check_count("--layers", args.layers)
    from transformers import LlamaConfig

    from mmlu_fast.benchmark.comparison import compare_speed
    from mmlu_fast.benchmark.models import shaped_model, whole_model
    from mmlu_fast.benchmark.workload import synthetic_data, trained_tokenizer
    from mmlu_fast.engine.model.handle import ModelHandle
    from mmlu_fast.engine.runtime.devices import best_device, parse_device, parse_dtype, usual_dtype
    from mmlu_fast.evaluation.task import TaskOptions

    data, synthetic = data_arguments(args) | {"shots": args.shots}, args.shape and not args.data
    data |= synthetic_data() if synthetic else {"data": args.data or "cais/mmlu"}
    questions = TaskOptions.of(**data).load()
    device, dtype = parse_device(args.device) or best_device(), parse_dtype(args.dtype)
    if args.shape:
        dtype = dtype or usual_dtype(LlamaConfig(dtype="bfloat16"), device)
        model = shaped_model(args.shape, device, dtype, args.layers)
        handle = ModelHandle(model, args.tokenizer or trained_tokenizer(questions))
    else:
        handle = ModelHandle(args.model, **values(args, MODEL))
        assert handle.checkpoint
        model = whole_model(handle.checkpoint, device, dtype or usual_dtype(handle.config, device), asked=bool(dtype))
    comparison = compare_speed(
        model,
        handle.tokenizer,
        data,
        name=args.model or f"random weights, {args.shape} shape, {model.config.num_hidden_layers} layers",
        data_name="random words in MMLU's lengths (not MMLU)" if synthetic else None,
        lm_eval_every=args.lm_eval_every,
    )
    print(json.dumps(asdict(comparison), indent=2) if args.json else comparison)
