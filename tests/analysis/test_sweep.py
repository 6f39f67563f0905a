from dataclasses import replace

import pytest

from mmlu_fast.analysis.sweep import sweep_table
from mmlu_fast.errors import UsageError
from tests.analysis.synthetic import answering, result_of


def run(picks, **options):
    return result_of(answering(picks), **options)


def lines(results):
    return [" ".join(line.split()) for line in sweep_table(results).splitlines()]


def test_models_go_down_by_size_and_shots_across():
    assert lines(
        [
            run("AAAA", name="unsized", parameters=None),
            run("AAAB", name="large", parameters=8_030_261_248),
            run("AABB", name="small", parameters=134_515_008),
            run("ABBB", name="small", parameters=134_515_008, shots=0),
        ]
    )[1:5] == [
        "Model Parameters 0-shot 5-shot",
        "small 135M 25.00 ± 25.00 50.00 ± 28.87",
        "large 8.03B - 75.00 ± 25.00",
        "unsized unknown - 100.00 ± 0.00",
    ]


def test_runs_that_are_not_comparable_get_tables_of_their_own():
    results = [run("AA"), run("AAA", shots=0), run("AA", protocol="original"), run("AA", chat=True)]
    assert sum(line.startswith("Model") for line in lines(results)) == 4


def test_no_run_hides_another_of_the_same_name():
    half = replace(run("AB"), model=replace(run("AB").model, dtype="bfloat16"))
    assert [line.split(" 1K ") for line in lines([run("AA"), run("BB"), half])[2:5]] == [
        ["tiny (float32)", "100.00 ± 0.00"],
        ["tiny (float32) #2", "0.00 ± 0.00"],
        ["tiny (bfloat16)", "50.00 ± 50.00"],
    ]


def test_an_empty_sweep_is_refused():
    with pytest.raises(UsageError, match="at least one"):
        sweep_table([])
