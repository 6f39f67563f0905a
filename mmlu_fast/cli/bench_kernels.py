"""`mmlu-fast bench --kernels`"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from mmlu_fast.benchmark.shapes import SHAPES
from mmlu_fast.cli.flags import Flags
from mmlu_fast.errors import UsageError, check_count, import_extra

# A batch of prompts' last tokens, and a training step's or a pack's tokens.
_DEFAULT_ROWS = {"cuda": [64, 1024, 16384], "cpu": [64, 1024]}
_LEAST_VOCABULARY = 4  # the choices


def _counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected positive whole numbers such as 64,2048, not {text!r}")
    return list(dict.fromkeys(map(int, parts)))


KERNEL_FLAGS: Flags = {
    "rows": {"type": _counts, "metavar": "N,...", "help": "tokens in a call (default: 64,1024; on a GPU also 16384)"},
    "width": {"type": int, "metavar": "N", "help": "the hidden size (default: the model's or the shape's)"},
    "vocabulary": {"type": int, "metavar": "N", "help": "(default: the model's or the shape's)"},
    "only": {"metavar": "A,B", "help": "such as label_logprobs,tree_attention (default: those and the other heads)"},
    "compile": {
        "action": argparse.BooleanOptionalAction,
        "help": "add torch.compile and FlexAttention to the peers (default: on a GPU)",
    },
    "plot": {"type": Path, "metavar": "FILE", "help": "also draw the speed-ups, as .png or .svg"},
}


def bench_kernels(args: argparse.Namespace) -> None:
    _check_flags(args)
    from mmlu_fast.benchmark.measure import hardware
    from mmlu_fast.benchmark.speed_ups.report import SpeedUps
    from mmlu_fast.benchmark.speed_ups.timing import compare_kernels
    from mmlu_fast.engine.runtime.devices import dtype_name

    name, setting = _setting(args)
    rows = args.rows or _DEFAULT_ROWS["cuda" if setting.device.type == "cuda" else "cpu"]
    cases = []
    for case in compare_kernels(setting, kernels=_kernels(args.only, has_attention=setting.sizes.heads > 0), rows=rows):
        cases.append(case)
        print(case, end="\n\n", file=sys.stderr if args.json else sys.stdout, flush=True)
    speed_ups = SpeedUps(
        name=name, sizes=setting.sizes, dtype=dtype_name(setting.dtype), hardware=hardware(setting.device), cases=cases
    )
    print(json.dumps(speed_ups.facts(), indent=2) if args.json else speed_ups, flush=True)
    if args.plot:
        from mmlu_fast.analysis.plots import render
        from mmlu_fast.results.storage import write_atomically

        write_atomically(args.plot, render(speed_ups.plot(), args.plot.suffix[1:].lower()))


def _check_flags(args: argparse.Namespace) -> None:
    if args.model and args.shape:
        raise UsageError("give either a MODEL or a --shape, not both")
    check_count("--width", args.width)
    check_count("--vocabulary", args.vocabulary, least=_LEAST_VOCABULARY)
    if args.plot:
        if args.plot.suffix.lower() not in (".png", ".svg"):
            raise UsageError(f"--plot takes a .png or .svg file, not {args.plot}")
        import_extra("matplotlib", "analysis")


def _setting(args: argparse.Namespace) -> tuple[str, Any]:
    """Whose sizes are timed, and the `Setting`. Of a model, only the config is read."""
    from transformers import LlamaConfig

    from mmlu_fast.benchmark.speed_ups.case import Setting, Sizes
    from mmlu_fast.engine.model.handle import ModelHandle
    from mmlu_fast.engine.runtime.devices import best_device, parse_device, parse_dtype, usual_dtype

    device, dtype = parse_device(args.device) or best_device(), parse_dtype(args.dtype)
    if args.model:
        config = ModelHandle(
            args.model, revision=args.revision, trust_remote_code=args.trust_remote_code, needs_tokenizer=False
        ).config
        name, sizes = args.model, Sizes.of_config(config)
    else:
        config, shape = LlamaConfig(dtype="bfloat16"), args.shape or ("8b" if device.type == "cuda" else "135m")
        name, sizes = f"the {shape} shape", Sizes.of_shape(SHAPES[shape])
    if args.width or args.vocabulary:
        name += ", with the sizes given"
    return name, Setting(
        sizes=sizes._replace(
            hidden_size=args.width or sizes.hidden_size, vocabulary=args.vocabulary or sizes.vocabulary
        ),
        device=device,
        dtype=dtype or usual_dtype(config, device),
        compile=device.type == "cuda" if args.compile is None else args.compile,
    )


def _kernels(only: str | None, *, has_attention: bool) -> list[str]:
    from mmlu_fast.benchmark.speed_ups.timing import KERNELS

    possible = [kernel for kernel in KERNELS if has_attention or kernel != "tree_attention"]
    asked = possible if only is None else [name.strip() for name in only.split(",")]
    if unknown := [name for name in asked if name not in possible]:
        raise UsageError(f"--only takes {', '.join(possible)}, not {unknown[0]!r}")
    return list(dict.fromkeys(asked))
