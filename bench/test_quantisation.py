"""The study in docs/quantisation.md: SmolLM2 in four GGUF formats on running text, beside llama-perplexity.

MMLU_FAST_BENCH_TEXT names a UTF-8 file. The published figures are for alice29.txt of the Canterbury corpus.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

from bench.setting import RUN_MODULE, SMOLLM2, TINY, cpu_only, model_of
from mmlu_fast import load_result, perplexity
from mmlu_fast.analysis.plots import render
from mmlu_fast.cli import main
from tests.gguf_files import write_gguf
from tests.perplexity.plain import TEXT, plain_chunks, plain_kl, plain_logprobs, plain_losses
from tests.tiny import make_model, make_tokenizer, saved

pytestmark = cpu_only
VARIANTS = ["Q8_0"] if TINY else ["Q8_0", "Q4_K_M", "Q4_0"]
CONTEXT = 32 if TINY else 512
CHUNKS = 8 if TINY else int(os.environ.get("MMLU_FAST_BENCH_CHUNKS", 24))  # llama.cpp needs 100 scored tokens
CHECKED_CHUNKS = 2  # against plain PyTorch
QUESTIONS = 50  # for KL at the answer letter
USUAL_TOKENS = 3_000 if TINY else 300_000  # WikiText-2's test set has about as many


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    if TINY:
        (path := tmp_path_factory.mktemp("text") / "sample.txt").write_text(TEXT, encoding="utf-8")
        return path
    if "MMLU_FAST_BENCH_TEXT" not in os.environ:
        pytest.skip("needs real prose: set MMLU_FAST_BENCH_TEXT to a UTF-8 file")
    return Path(os.environ["MMLU_FAST_BENCH_TEXT"]).resolve()


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer() if TINY else transformers.AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="module")
def model():
    return model_of("SmolLM2")


@pytest.fixture(scope="module")
def files(text, model, tokenizer, tmp_path_factory):
    """By format. They are quantised by llama.cpp itself, with no importance matrix."""
    if not (shutil.which("llama-quantize") and shutil.which("llama-perplexity")):
        pytest.skip("needs llama.cpp's llama-quantize and llama-perplexity on the PATH")
    folder = tmp_path_factory.mktemp("gguf")
    found = {"F32": write_gguf(model, tokenizer, folder / "F32.gguf", rule="gpt-2" if TINY else "smollm")}
    for kind in VARIANTS:
        found[kind] = folder / f"{kind}.gguf"
        subprocess.run(["llama-quantize", found["F32"], found[kind], kind], check=True, capture_output=True)
    yield found
    shutil.rmtree(folder)


class Finished(NamedTuple):
    stdout: str
    stderr: str
    seconds: float
    disk_bytes: int  # the most that its output folder held


def bytes_in(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # it was deleted meanwhile
                total += os.path.getsize(os.path.join(parent, name))
    return total


def run_measured(command, *, cwd, output):
    """Runs a command that writes to the folder `output`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    start, disk_bytes = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as pool:
        words = list(map(str, command))
        running = pool.submit(subprocess.run, words, cwd=cwd, env=environment, capture_output=True, text=True)
        while wait([running], timeout=0.25).not_done:
            disk_bytes = max(disk_bytes, bytes_in(output))
    process, seconds = running.result(), time.perf_counter() - start
    assert process.returncode == 0, process.stderr
    return Finished(process.stdout, process.stderr, seconds, max(disk_bytes, bytes_in(output)))


def llama_cpp_study(files, text, output):
    """One run that writes the reference's logits, and one for each variant that reads them."""
    flags = ["--file", text, "--ctx-size", CONTEXT, "--chunks", CHUNKS, "--kl-divergence-base", output / "logits"]
    flags += ["--threads", torch.get_num_threads(), "--batch-size", CONTEXT, "--no-warmup"]
    for kind, path in files.items():
        if kind == "F32":
            mode, labels = [], {"perplexity": "Final estimate: PPL ="}
        else:
            mode, labels = ["--kl-divergence"], {"perplexity": r"Mean PPL\(Q\) +:", "kl": "Mean +KLD:"}
        run = run_measured(["llama-perplexity", "--model", path, *flags, *mode], cwd=output, output=output)
        printed = run.stdout + run.stderr
        figures = {name: float(re.search(label + r" +(-?[\d.]+)", printed)[1]) for name, label in labels.items()}
        system = re.search("system_info: (.*)", printed)  # shows whether the build uses the processor's vectors
        yield kind, figures | {"seconds": run.seconds, "disk_bytes": run.disk_bytes, "system": system and system[1]}


def our_study(files, text, output, *flags):
    """One command, and what it printed."""
    command = [*RUN_MODULE, "mmlu_fast", "perplexity", *(files[kind].name for kind in VARIANTS), "--reference=F32.gguf"]
    command += ["--text", text, "--context", CONTEXT, "--chunks", CHUNKS, "--json", "--output", output, *flags]
    run = run_measured(command, cwd=files["F32"].parent, output=output)
    return run, json.loads(run.stdout)


def figures_by_format(printed):
    figures = {"F32": {"perplexity": printed["runs"][0]["reference_perplexity"]["value"]}}
    for kind, variant in zip(VARIANTS, printed["runs"], strict=True):
        figures[kind] = {"perplexity": variant["perplexity"], "kl": variant["divergence"]["mean"]}
    return figures


def test_study_in_bfloat16(once, save_figures, files, text, tmp_path):
    """The nearest to llama.cpp's work: the variants round their activations, and there is no noise floor."""
    run, printed = once(lambda: our_study(files, text, tmp_path, "--dtype=bfloat16", "--no-noise-floor"))
    save_figures(chunks=CHUNKS, ours=figures_by_format(printed), seconds=run.seconds, disk_bytes=run.disk_bytes)


def test_study_beside_llama_cpp(once, save_figures, files, text, tmp_path):
    """Whole commands are timed, with their imports and loading. The plot is left in pytest's temporary folder."""
    folder, names, output = files["F32"].parent, [files[kind].name for kind in VARIANTS], tmp_path / "runs"
    run, printed = once(lambda: our_study(files, text, output))
    ours = figures_by_format(printed)
    with contextlib.chdir(folder):  # the saved results again, for their table and plot
        results = perplexity(names, text, reference="F32.gguf", context=CONTEXT, chunks=CHUNKS, output=output)
    (tmp_path / "quantisation.png").write_bytes(render(results.plot(), "png"))
    save_figures(
        text={"name": text.name, "sha256": hashlib.sha256(text.read_bytes()).hexdigest()},
        chunks=CHUNKS,
        table=[results.table().header, *results.table().rows],
        ours=ours,
        seconds=run.seconds,
        noise_floor_seconds=printed["noise_floor"]["stats"]["seconds"],
        disk_bytes=run.disk_bytes,
    )

    (logits := tmp_path / "logits").mkdir()
    theirs = dict(llama_cpp_study(files, text, logits))
    shutil.rmtree(logits)
    save_figures(llama_cpp=theirs)
    assert ours["F32"]["perplexity"] == pytest.approx(theirs["F32"]["perplexity"], rel=0.002)


def test_kl_against_plain_pytorch(once, save_figures, files, text, model, tokenizer):
    """On whole logits in float64, with the weights dequantised by transformers."""
    settings = {"context": CONTEXT, "chunks": CHECKED_CHUNKS, "noise_floor": False, "progress": False}
    results = once(lambda: perplexity([files[kind] for kind in VARIANTS], text, reference=files["F32"], **settings))
    chunks = plain_chunks(tokenizer, text.read_bytes().decode(), CONTEXT, CHECKED_CHUNKS)
    exact, errors = plain_logprobs(model, chunks), {}
    for kind, result in zip(VARIANTS, results, strict=True):
        dequantised = transformers.AutoModelForCausalLM.from_pretrained(
            files[kind].parent, gguf_file=files[kind].name, config=model.config, dtype=torch.float32
        )
        logprobs = plain_logprobs(dequantised, chunks)
        errors[kind] = {
            "kl": result.divergence.mean / float(plain_kl(exact, logprobs).mean()) - 1,
            "perplexity": result.perplexity / float(plain_losses(logprobs, chunks).mean().exp()) - 1,
        }
    save_figures(errors=errors, chunks=CHECKED_CHUNKS)
    assert all(abs(error["kl"]) < 0.01 and abs(error["perplexity"]) < 0.002 for error in errors.values())


def test_kl_at_the_answer_letter(once, save_figures, files, choose, tmp_path):
    data = choose(["world_religions"])
    if "shots_data" in data:
        pytest.skip("needs the real questions: set MMLU_FAST_SHARED")
    command = ["sweep", *(str(files[kind]) for kind in VARIANTS), *(f"--name={kind}" for kind in VARIANTS)]
    command += [f"--data={data['data']}", f"--subjects={data['subjects'][0]}", f"--shots={data.get('shots', 5)}"]
    command += [f"--limit={data.get('limit', QUESTIONS)}", f"--reference={files['F32']}", f"--output={tmp_path}"]
    assert once(lambda: main(command)) == 0
    results = {result.model.name: result for result in map(load_result, tmp_path.glob("*shot"))}
    save_figures(
        questions=len(results[VARIANTS[0]].questions),
        divergence={kind: vars(results[kind].divergence) for kind in VARIANTS},
    )


MEASURED_RUN = """
import pathlib, re, sys
from mmlu_fast import perplexity
folder, *texts = sys.argv[1:]
for text in map(pathlib.Path, texts):
    result = perplexity(folder, text, reference=folder, noise_floor=False, max_host_memory="8MiB", progress=False)
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
    print(result.settings.chunks * result.settings.context, peak)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident set from /proc")
def test_memory_at_ten_times_the_text(once, save_figures, text, tmp_path):
    """A toy model, so that the text's part of the peak shows. The text is repeated to make up the size."""
    tokenizer, content = make_tokenizer(), text.read_bytes().decode()
    folder = saved(make_model("llama", num_hidden_layers=1), tokenizer, tmp_path / "model")
    characters = USUAL_TOKENS * len(content) // len(tokenizer.encode(content, verbose=False))
    for name, size in {"usual": characters, "tenfold": 10 * characters}.items():
        (tmp_path / name).write_bytes((content * math.ceil(size / len(content)))[:size].encode())
    command = [sys.executable, "-c", MEASURED_RUN, folder, "usual", "tenfold"]
    run = once(lambda: run_measured(command, cwd=tmp_path, output=tmp_path / "nothing"))
    tokens, peak_bytes = zip(*(map(int, line.split()) for line in run.stdout.splitlines()), strict=True)
    save_figures(tokens=tokens, peak_bytes=peak_bytes)
