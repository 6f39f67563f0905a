"""A generated answer that names no choice is wrong, and is nobody's letter."""

import json
from dataclasses import replace

from mmlu_fast import compare, load_result
from mmlu_fast.cli import main
from tests.analysis.synthetic import question, result_of


def test_every_analysis_takes_it(tmp_path, capsys):
    def run(*predictions):
        made = (question(i, prediction=x, probs=(1, 0, 0, 0)) for i, x in enumerate(predictions))
        return result_of([replace(q, probs=None, logprobs=None, generation="") for q in made], protocol="unifiedqa")

    answered, silent = run(0, 1), run(None, 1)
    versions = [
        json.loads(result.save(tmp_path, overwrite=True).read_text())["format_version"] for result in (answered, silent)
    ]
    assert versions == [1, 2] and load_result(tmp_path) == silent
    assert (silent.accuracy, silent.letter_bias.letters["A"].picked) == (0, 0)
    assert compare(answered, silent).flip_table().rows == [["sums", "0", "A", "A", "-", "lost"]]
    assert silent.to_dataframe().prediction.isna().tolist() == [True, False] and ",0,,," in silent.to_csv()
    assert main(["show", str(tmp_path)]) == main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    assert "1 of 2 answers name no choice" in " ".join(capsys.readouterr().out.split())
