import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
import transformers

from bench.setting import DEVICE, DTYPE, SHAPE, SIMULATED, SMOLLM2, TINY
from mmlu_fast.benchmark.limits import bandwidth_limit, matmul_limit
from mmlu_fast.benchmark.measure import finish, hardware, measure
from mmlu_fast.benchmark.speed_ups.case import Setting, Sizes
from mmlu_fast.benchmark.speed_ups.timing import make_case, time_case
from mmlu_fast.benchmark.workload import synthetic_data, trained_tokenizer
from mmlu_fast.data import load_questions
from mmlu_fast.results.storage import write_atomically

_SAVED_CASES = pytest.StashKey[dict]()


def pytest_addoption(parser):
    about = (
        "like --benchmark-json, but written after each case, so that a run that is killed keeps what it has measured"
    )
    parser.addoption("--save", type=Path, metavar="PATH", help=about)


def recorded(case):
    """The part of pytest-benchmark's account of a case that is kept. A simulation has no timings."""
    kept = {name: case[name] for name in ("group", "name", "param", "extra_info")}
    if not SIMULATED:
        kept["stats"] = {name: case["stats"][name] for name in ("median", "min", "max", "rounds")}
    return kept


def pytest_benchmark_update_json(config, benchmarks, output_json):
    output_json["machine_info"] = hardware(DEVICE)
    output_json["benchmarks"] = list(map(recorded, output_json["benchmarks"]))
    del output_json["commit_info"]


def save_case(item):
    """Write the file of --save, with this case as far as it has got."""
    path, benchmark = item.config.getoption("save", None), item.funcargs.get("benchmark")
    if path and benchmark and benchmark.stats:
        cases = item.config.stash.setdefault(_SAVED_CASES, {})
        cases[item.nodeid] = recorded(benchmark.stats.as_dict(include_data=False))
        run = {"machine_info": hardware(DEVICE), "benchmarks": list(cases.values())}
        write_atomically(path, json.dumps(run, indent=2) + "\n")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    outcome = yield  # raises if the case fails
    save_case(item)
    return outcome


@pytest.fixture
def save_figures(request, benchmark):
    """Adds figures to the case and saves it at once, for a long case that has more to measure."""

    def save(**figures):
        benchmark.extra_info.update(figures)
        save_case(request.node)
        print(figures)

    return save


@pytest.fixture(scope="session")
def data():
    """`evaluate`'s data arguments: the real questions where they are at hand, and else random words."""
    if TINY:
        return {"data": "sample", "limit": 4, "shots": 2}
    shared = os.environ.get("MMLU_FAST_SHARED")
    return {"data": str(Path(shared, "mmlu").resolve())} if shared else synthetic_data()


@pytest.fixture(scope="session")
def tokenizer(data):
    """SmolLM2's for the real questions, where it can be had; else one trained on the questions."""
    if TINY:
        return trained_tokenizer(load_questions("sample"), SHAPE.vocabulary)
    if "shots_data" not in data:
        with suppress(OSError):
            return transformers.AutoTokenizer.from_pretrained(os.environ.get("MMLU_FAST_BENCH_TOKENIZER", SMOLLM2))
    return trained_tokenizer(load_questions(**data))


@pytest.fixture(scope="session")
def peak_rate():
    return matmul_limit(SHAPE.hidden_size, DEVICE, DTYPE)


@pytest.fixture
def time_kernel(benchmark, peak_rate):
    """Times `work`, and notes its memory and its share of whichever limit binds: arithmetic or bandwidth."""

    def run(group, work, *, operations=0, moved=0):
        def synchronised():
            work()
            finish(DEVICE)

        benchmark.group = group
        if DEVICE.type == "cuda":
            synchronised()  # compiles
        _, seconds, benchmark.extra_info["memory"] = measure(work, DEVICE)
        benchmark(synchronised) if seconds < 2 and not TINY else benchmark.pedantic(synchronised, rounds=2)
        least = max(operations / peak_rate, moved and moved / bandwidth_limit(DEVICE, moved, 0 if TINY else 0.5))
        benchmark.extra_info["share_of_limit"] = least / benchmark.stats["median"]

    return run


@pytest.fixture
def beside_peers(benchmark, once, peak_rate):
    """Runs a case of `mmlu-fast bench --kernels`, and keeps its times."""

    def run(kernel, *, rows, backward=False, compile=False):
        setting = Setting(Sizes.of_shape(SHAPE), DEVICE, DTYPE, compile=compile and not SIMULATED)
        times = once(lambda: time_case(make_case(kernel, setting, rows=rows, backward=backward), setting, peak_rate))
        if not SIMULATED:
            benchmark.extra_info.update(times.facts())
        print(times)
        return times

    return run


@pytest.fixture
def choose(data):
    """The data arguments for some subjects. At a toy size, one of the sample's stands for them."""
    return lambda subjects: data | {"subjects": ["anatomy"] if TINY else subjects}


@pytest.fixture
def once(benchmark):
    """Runs long work one time."""
    return lambda work: benchmark.pedantic(work, rounds=1, iterations=1)
