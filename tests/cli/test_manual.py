"""The manual against the product: its examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
from pathlib import Path

import pytest
from huggingface_hub import constants

import mmlu_fast
from mmlu_fast import errors
from mmlu_fast.benchmark import doctor
from mmlu_fast.benchmark.shapes import SHAPES
from mmlu_fast.cli import build_parser
from mmlu_fast.data import DataOptions, load_questions
from tests.cli.manual import PAGES, ROOT, Reader, blocks_of, our_arguments, shell_commands
from tests.data.conftest import allowed_addresses  # noqa: F401  (no example may reach a real host)
from tests.server.conftest import mock  # noqa: F401

QUICK_PAGES = {"api", "data", "protocols", "results", "servers"}  # the others benchmark, plot or train


@pytest.fixture
def reader(tmp_path, monkeypatch, llama_folder, tokenizer, mock, allowed_addresses):  # noqa: F811
    allowed_addresses.add(mock.server_address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(doctor, "_SECONDS", 0)
    tiny = SHAPES["tiny"]._replace(vocabulary=8192)
    for name in SHAPES:
        monkeypatch.setitem(SHAPES, name, tiny)
    return Reader(llama_folder, tokenizer, mock)


def give_lm_eval_a_tiny_arc(monkeypatch):
    """Its own task on the sample's questions, without the seconds that it takes to index all the other tasks."""
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    from lm_eval.tasks import TaskManager

    rows = [
        {"question": q.text, "choices": {"text": q.choices, "label": list("ABCD")}, "answerKey": "ABCD"[q.answer]}
        for q in load_questions("sample", limit=1).questions
    ]
    splits = datasets.DatasetDict(dict.fromkeys(("train", "validation", "test"), datasets.Dataset.from_list(rows)))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    index = TaskManager.__init__
    arc = str(Path(lm_eval.__file__).parent / "tasks" / "arc")
    monkeypatch.setattr(
        TaskManager, "__init__", lambda self, *_, **__: index(self, include_path=arc, include_defaults=False)
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if any(block.language in ("python", "bash", "sh") for block in blocks_of(page))
    ],
)
def test_the_examples_run(page, reader, monkeypatch):
    blocks = list(blocks_of(page))
    if any("arc_easy" in block.text for block in blocks):
        give_lm_eval_a_tiny_arc(monkeypatch)
    for block in blocks:
        reader.follow(block)


def test_every_example_parses():
    """Also those of the slow pages, and the commands inside tables and sentences."""
    parser = build_parser()
    for page in PAGES:
        scripts = re.findall(r"`(mmlu-fast \w+ [^-`][^`]*)`", page.read_text("utf-8"))
        for block in blocks_of(page):
            if block.language == "python":
                compile(block.text, page, "exec")
            elif block.language in ("bash", "sh"):
                scripts.append(block.text)
        for arguments in filter(None, map(our_arguments, shell_commands("\n".join(scripts)))):
            assert arguments[0] == "lm-eval" or callable(parser.parse_args(arguments).handler)


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def words_in_code(page):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose_of(ROOT / "docs" / page)))))


def test_the_reference_names_all_that_is_public():
    commands = re.findall(r"^    ([a-z][\w-]*)", build_parser().format_help(), re.M)
    arguments = [name for f in (mmlu_fast.evaluate, mmlu_fast.score) for name in inspect.signature(f).parameters]
    error_names = [name for name in vars(errors) if name.endswith("Error")]
    assert "doctor" in commands
    assert {*mmlu_fast.__all__, *commands, *arguments, *error_names} - words_in_code("api.md") == {"data_options"}
    assert DataOptions.__annotations__.keys() <= words_in_code("data.md")
    assert inspect.signature(mmlu_fast.Server).parameters.keys() <= words_in_code("servers.md")
