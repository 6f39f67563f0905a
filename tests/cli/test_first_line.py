"""A command says something before the seconds that it spends on importing torch."""

import os
import subprocess
import sys

import pytest

# The process ends where torch would be imported, so whatever it has printed came before the wait.
UNTIL_TORCH = """
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch" and os._exit(77))
from mmlu_fast.cli import main
sys.exit(main())
"""
LINE = "mmlu-fast: importing torch\n"
RUN = ["run", "./model", "--data", "sample"]
RANK = {"MASTER_ADDR": "localhost", "WORLD_SIZE": "2"}


def until_torch(words, environment):
    command = [sys.executable, "-c", UNTIL_TORCH, *words]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("words", "environment", "shown"),
    [
        ([*RUN, "--json"], {}, LINE),
        (["plan", "./model", "--json"], {}, LINE),
        ([*RUN, "--no-progress"], {}, ""),
        (RUN, RANK | {"RANK": "0"}, LINE),
        (RUN, RANK | {"RANK": "1"}, ""),
        ([*RUN, "--no-distributed"], RANK | {"RANK": "1"}, LINE),
    ],
)
def test_a_line_comes_before_torch(words, environment, shown):
    process = until_torch(words, environment)
    assert (process.returncode, process.stdout, process.stderr) == (77, "", shown)


def test_a_command_that_needs_no_torch_says_nothing_of_it(tmp_path):
    process = until_torch(["compare", str(tmp_path / "a"), str(tmp_path / "b")], {})
    assert process.returncode == 2 and process.stderr.startswith("mmlu-fast: error:")
