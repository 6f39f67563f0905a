"""`mmlu-fast doctor`"""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from mmlu_fast.benchmark.shapes import SHAPES
from mmlu_fast.cli.flags import ENGINE, add_flags


def add_commands(commands: Any) -> None:
    about = "check and time every kernel on this machine; a bug report should include this"
    parser = commands.add_parser("doctor", help=about, description=about)
    parser.add_argument(
        "--tune", action="store_true", help="first time a few tiles a kernel, and keep this card's best"
    )
    parser.add_argument("--shape", choices=SHAPES, help="whose sizes to use (default: 8b on a GPU, else 135m)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    dtype = {"default": "auto", "help": "float32, float16 or bfloat16 (default: 16 bits on a GPU, else float32)"}
    add_flags(parser, "device", {"device": ENGINE["device"], "dtype": dtype})
    parser.set_defaults(handler=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    from transformers import LlamaConfig

    from mmlu_fast.benchmark.doctor import diagnose, tune
    from mmlu_fast.engine.runtime.devices import best_device, parse_device, parse_dtype, usual_dtype

    device = parse_device(args.device) or best_device()
    dtype = parse_dtype(args.dtype) or usual_dtype(LlamaConfig(dtype="bfloat16"), device)
    shape = SHAPES[args.shape or ("8b" if device.type == "cuda" else "135m")]
    if args.tune:
        kept = [f"{name}: {tile}" for name, tile in tune(shape, device, dtype).items()]
        print("\n".join(["Kept:", *kept]) if kept else "No tile beat the defaults.", file=sys.stderr)
    diagnosis = diagnose(shape, device, dtype)
    print(json.dumps(asdict(diagnosis) | {"verdict": diagnosis.verdict}, indent=2) if args.json else diagnosis)
    return 1 if diagnosis.faults else 0
