import re
import shlex
from pathlib import Path

import pytest

from mmlu_fast.cli import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands():
    for page in PAGES:
        for block in re.findall(r"```(?:ba)?sh\n(.*?)```", page.read_text("utf-8"), re.S):
            for words in re.findall(r"(?:mmlu-fast|-m mmlu_fast) (?!lm-eval)([^#>\n]+)", block):
                yield pytest.param(shlex.split(words), id=f"{page.stem}-{words.split()[0]}")


@pytest.mark.parametrize("words", list(commands()))
def test_the_manuals_commands_parse(words):
    assert callable(build_parser().parse_args(words).handler)
