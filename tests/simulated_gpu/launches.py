"""Triton's launches on the simulated device: interpreted, or by much quicker CPU code that stands in for a kernel."""

import dataclasses
from unittest.mock import patch

import torch

from tests.simulated_gpu.mixer_stand_ins import STAND_INS
from tests.simulated_gpu.tensors import on_device, tensors_in, undisguised, uses_of
from tests.simulated_gpu.traffic import kernel_traffic

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_WRITES = {
    "_rms_norm_kernel": ["out"],
    **{f"_dequantise_{name}_kernel": ["out"] for name in ("scaled", "fp4", "gptq", "awq", "compressed", "bnb", "ggml")},
    "_rotary_kernel": ["states"],
    "_gated_activation_kernel": ["gate"],
    "_tree_attention_kernel": ["output"],
    "_grouped_matmul_kernel": ["output"],
    "_combine_routes_kernel": ["result"],
    "_delta_convolution_kernel": ["qkv"],
    "_delta_chunk_kernel": ["inverses", "scores", "summed_decay"],
    "_delta_recurrence_kernel": ["output", "lane_states"],
    "_choice_softmax_kernel": ["probs"],
    "_scan_kernel": ["row_maxes", "sum_exps", "top_ids", "moments"],
    "_join_kernel": ["joined_maxes", "joined_sums", "joined_ids", "joined_moments", "values"],
    "_finish_kernel": ["logprobs", "top_logits", "log_sums", "best_ids", "entropies"],
    "_logit_gradients_kernel": ["grads", "grads_q"],
}


def launching(gpu):
    from triton.runtime.interpreter import InterpretedFunction

    interpreted = InterpretedFunction.__getitem__

    def launcher(kernel, grid):
        def launch(*args, **constants):
            name, named = kernel.__name__, dict(zip(kernel.arg_names, args, strict=False)) | constants
            if not all(map(on_device, tensors_in(args, constants))):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if any(count > limit for count, limit in zip(grid, _GRID_LIMITS, strict=False)):
                raise RuntimeError("Triton Error [CUDA]: invalid argument")
            written = [named[argument] for argument in _WRITES[name]]
            gpu.timeline.enqueue(name, uses_of(tensors_in(args, constants)), uses_of(tensors_in(written)))
            if gpu.on_launch:
                with undisguised():
                    traffic = kernel_traffic(name, named)
                gpu.on_launch(name, tensors_in(args, constants), 1, traffic)
            with undisguised(), gpu.arithmetic(), torch.no_grad():
                if gpu.interpret:
                    return interpreted(kernel, grid)(*args, **constants)
                for target, values in zip(written, _stand_in(name, named), strict=False):
                    if target is not None:
                        target.copy_(values)

        return launch

    return patch.object(InterpretedFunction, "__getitem__", launcher)


def _stand_in(name, a):
    """What the kernel writes, given its arguments by name."""
    from mmlu_fast.kernels import gated_activation, rms_norm, rotary, tree_attention

    if name in STAND_INS:
        return STAND_INS[name](a)
    if name.startswith("_dequantise_"):
        return _dequantise_stand_in(name, a)
    if name == "_rms_norm_kernel":
        given = a["states"], a["weight"], a["eps"], a["OFFSET"], a["residual"]
        return [rms_norm.rms_norm_reference(*given, round_once=a["ROUND_ONCE"], gate=a["gate"])]
    if name == "_rotary_kernel":
        pairing = ("halves", "neighbours to halves", "neighbours")[a["READS_NEIGHBOURS"] + a["WRITES_NEIGHBOURS"]]
        norm = rotary.HeadNorm(a["norm_weight"], a["eps"], a["OFFSET"], a["ROUND_ONCE"])
        form = {"pairing": pairing, "half_tables": a["HALF_TABLES"], "norm": None if norm.weight is None else norm}
        return [rotary.rotary_reference(a["states"], a["cos"], a["sin"], **form)]
    if name == "_gated_activation_kernel":
        return [gated_activation.gated_activation_reference(a["gate"], a["up"], "gelu_tanh" if a["GELU"] else "silu")]
    if name == "_tree_attention_kernel":
        layout = tree_attention.TreeLayout(a["query_rows"], a["positions"], a["subtree_end"])
        options = {option: a[option] for option in ("scale", "window", "softcap", "sinks")}
        return [tree_attention.tree_attention(a["query"], a["key"], a["value"], layout, backend="native", **options)]
    return _head_stand_in(name, a)


def _dequantise_stand_in(name, a):
    from mmlu_fast.kernels.dequantise import bnb, dequantise_into, fp4, ggml, integers, scaled

    kinds = scaled.Scaled, fp4.Fp4, integers.Gptq, integers.Awq, integers.CompressedIntegers, bnb.Bnb, ggml.Ggml
    (kind,) = (kind for kind in kinds if kind.kernel.__name__ == name)
    layout = kind(**{field.name: a[field.name.upper()] for field in dataclasses.fields(kind)})
    float8 = {type_name: dtype for dtype, type_name in scaled.FLOAT8_TYPES.items()}
    parts = [
        a[part].view(float8.get(a.get(f"{part[:-1].upper()}_TYPE"), a[part].dtype))
        for part in layout.parts(a["rows"], a["columns"])
    ]
    dequantise_into(a["out"], layout, parts, backend="torch")
    return []


def _head_stand_in(name, a):
    from mmlu_fast.kernels import choice_softmax, logit_gradients, scan, token_logprobs

    if name == "_join_kernel":
        sums = scan.Sums(a["row_maxes"], a["sum_exps"], a["top_ids"], a["moments"]).joined()
        return [*sums, scan.value_of(sums)]
    heads = [scan.Head(*a[key][: len(scan.Head._fields)]) for key in ("head", "head_q") if a.get(key) is not None]
    if name == "_choice_softmax_kernel":
        return [choice_softmax.choice_softmax_reference(heads[0], a["choice_ids"])]
    if name == "_logit_gradients_kernel":
        return logit_gradients.logit_gradients_reference("torch", heads, a["terms"], a["first_token"])
    if name == "_finish_kernel":
        wanted = {"argmax": a["best_ids"] is not None, "entropy": a["entropies"] is not None}
        return token_logprobs.scores_by_tiles("torch", heads[0], a["token_ids"], **wanted)
    if a["moments"] is None:
        return []  # the finish's stand-in needs no partial sums
    sums = scan.scan_tiles("torch", heads, a["top_ids"] is not None, True)
    return sums._replace(sum_exp=sums.sum_exp / a["splits"], moment=sums.moment / a["splits"])  # equal splits
