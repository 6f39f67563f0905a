"""The choice of a library, on a clock that each stand-in library moves by a set amount."""

from types import SimpleNamespace

import pytest

from mmlu_fast.errors import UsageError
from mmlu_fast.kernels import matmul_library


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Each call is as a new process's first."""
    clock = [0.0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("MMLU_FAST_CPU_PRODUCTS", raising=False)
    monkeypatch.setattr(matmul_library, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def run(kind="a matmul", **seconds):
        monkeypatch.setattr(matmul_library, "_chosen", {})

        def sample(library):
            return lambda: clock.append(clock.pop() + seconds[library])

        return matmul_library.fastest(list(seconds), rows=1024, weights=2**20, kind=kind, sample=sample)

    return run


def test_the_fastest_is_taken_unless_its_lead_may_be_noise(choose):
    assert choose("one", native=1.0, torch=3.0, onednn=0.5) == "onednn"
    assert choose("another", native=1.0, torch=0.95, onednn=2.0) == "native"


def test_a_later_process_makes_the_same_choice(choose):
    assert choose(native=2.0, torch=1.0) == "torch"
    assert choose(native=1.0, torch=2.0) == "torch"
    (saved,) = matmul_library.choices_folder().iterdir()
    saved.write_bytes(b"\xff damaged")
    assert choose(native=1.0, torch=2.0) == "native"
    assert choose(native=2.0, torch=1.0) == "native"


def test_a_cache_that_cannot_be_written_costs_only_the_timing(choose, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert choose(native=2.0, torch=1.0) == "torch"


def test_a_library_can_be_pinned(choose, monkeypatch):
    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", "onednn")
    assert choose(native=1.0, torch=2.0, onednn=3.0) == "onednn"
    assert choose(native=1.0, torch=2.0) == "torch"
    monkeypatch.setenv("MMLU_FAST_CPU_PRODUCTS", "mkl")
    with pytest.raises(UsageError, match=r"MMLU_FAST_CPU_PRODUCTS must be .* not 'mkl'"):
        choose(native=1.0, torch=2.0)
