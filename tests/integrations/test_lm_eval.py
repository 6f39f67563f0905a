"""Through lm-eval's own simple_evaluate and command line, on local tasks."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from mmlu_fast import evaluate
from mmlu_fast.cli import main
from mmlu_fast.cli.lm_eval import _back_end
from mmlu_fast.data import load_questions
from tests.engine.families import FAMILIES
from tests.tiny import assert_scores, make_tokenizer

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from mmlu_fast.integrations.lm_eval import FastLM  # noqa: E402

MMLU = Path(lm_eval.__file__).parent / "tasks" / "mmlu"
SAMPLE = load_questions("sample", subjects=["anatomy"])
ANATOMY = {"data": "sample", "subjects": ["anatomy"], "progress": False}
TASKS = {
    "letters": {"include": str(MMLU / "default" / "mmlu_anatomy.yaml"), "tag": []},
    "texts": {"include": str(MMLU / "continuation" / "mmlu_anatomy.yaml"), "tag": []},
    "written": {
        "include": str(MMLU / "generative" / "mmlu_anatomy.yaml"),
        "tag": [],
        "generation_kwargs": {"max_gen_toks": 6, "until": ["e", "</s>"]},
    },
    "unprompted": {
        "output_type": "loglikelihood",
        "doc_to_text": "",
        "doc_to_target": "{{question}}",
        "num_fewshot": 0,
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question * 4}}",
        "num_fewshot": 0,
    },
    "generated": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"max_gen_toks": 4, "until": ["\n"], "do_sample": False},
        "num_fewshot": 0,
    },
}


@pytest.fixture(scope="module")
def task_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for split, questions in (("test", SAMPLE.questions), ("dev", SAMPLE.examples["anatomy"])):
        rows = [{"question": q.text, "choices": q.choices, "answer": q.answer} for q in questions]
        (folder / f"{split}.json").write_text(json.dumps(rows))
    files = {
        "data_files": {split: str(folder / f"{split}.json") for split in ("test", "dev")},
        "cache_dir": str(folder / "cache"),
    }
    for name, task in TASKS.items():
        local = {
            "task": name,
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": files,
            "test_split": "test",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | local))
    return folder


@pytest.fixture(autouse=True)
def no_download_count(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def responses(backend, folder, tasks, **options):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    run = lm_eval.simple_evaluate(backend, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)
    return {task: [[answer[0] for answer in sample["resps"]] for sample in run["samples"][task]] for task in tasks}


def assert_same(ours, theirs):
    for task in theirs:
        for found, expected in zip(sum(ours[task], []), sum(theirs[task], []), strict=True):  # noqa: RUF017
            if isinstance(expected, tuple):
                assert found[0] == pytest.approx(expected[0], abs=1e-3) and found[1] == expected[1]
            else:
                assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*shortened")
@pytest.mark.parametrize(
    ("backend", "run"),
    [({}, {}), ({"max_length": 40}, {}), ({"add_bos_token": False}, {}), ({}, {"apply_chat_template": True})],
    ids=["as is", "cut", "no BOS", "chat"],
)
def test_fastlm_gives_what_hf_gives(llama, tokenizer, task_folder, backend, run):
    run = run | {"num_fewshot": 2}
    theirs = responses(HFLM(llama, tokenizer=tokenizer, **backend), task_folder, list(TASKS), **run)
    assert_same(responses(FastLM(llama, tokenizer, **backend), task_folder, list(TASKS), **run), theirs)


def test_fastlm_leaves_a_head_that_the_config_calls_tied(task_folder):
    model = next(family for family in FAMILIES if family.name == "T5, UnifiedQA").model()
    tokenizer, tasks = make_tokenizer(template="$A </s>"), ["letters", "texts", "perplexity"]
    theirs = HFLM(model, tokenizer=tokenizer)
    model.lm_head.weight = head = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    ours = FastLM(model, tokenizer)
    assert model.lm_head.weight is head and "tie_weights" not in vars(model)
    assert_same(responses(ours, task_folder, tasks), responses(theirs, task_folder, tasks))


@pytest.mark.parametrize(
    ("task", "protocol", "chat", "system"),
    [
        ("letters", "lm-eval", False, None),
        ("letters", "lm-eval", False, "Be brief."),
        ("letters", "lm-eval", True, "Be brief."),
        ("texts", "continuation", False, None),
        ("texts", "continuation", True, None),
    ],
)
def test_evaluate_gives_what_lm_evals_own_mmlu_task_gives(llama, tokenizer, task_folder, task, protocol, chat, system):
    run = {"num_fewshot": 5, "apply_chat_template": chat, "system_instruction": system}
    theirs = responses(HFLM(llama, tokenizer=tokenizer), task_folder, [task], **run)
    result = evaluate(llama, tokenizer, protocol=protocol, chat=chat, system_prompt=system, **ANATOMY)
    assert_scores(result, torch.tensor([[logprob for logprob, _ in row] for row in theirs[task]]), 1e-3)


def test_the_command_passes_flags_through(llama_folder, task_folder, tmp_path, monkeypatch):
    monkeypatch.delattr(HFLM, "_loglikelihood_tokens")
    flags = [
        "--model_args",
        f"pretrained={llama_folder}",
        "--tasks",
        str(task_folder / "letters.yaml"),
        "--model",
        "hf",
        "--device",
        "cpu",
    ]
    assert main(["lm-eval", *flags, "--num_fewshot", "5", "--output_path", str(tmp_path)]) == 0
    (saved,) = tmp_path.rglob("results*.json")
    ours = evaluate(llama_folder, data="sample", subjects=["anatomy"], progress=False)
    assert json.loads(saved.read_text())["results"]["letters"]["acc,none"] == ours.accuracy


@pytest.mark.parametrize(
    ("words", "config", "ours", "said"),
    [
        ([], None, True, ""),
        (["--model=hf"], None, True, "hf runs on our engine"),
        ([], "hf", True, "hf runs on our engine"),
        ([], "vllm", False, "vllm runs as it is"),
        (["-M", "dummy"], "hf", False, "dummy runs as it is"),
        (["-M", "hf", "--model_args", "mixed_precision_dtype=float16"], None, False, "hf runs as it is"),
    ],
)
def test_the_command_says_which_back_end_runs(tmp_path, capsys, words, config, ours, said):
    (tmp_path / "run.yaml").write_text(f"model: {config}")
    assert (
        _back_end([*words, *["--config", str(tmp_path / "run.yaml")] * bool(config)]) == ["--model", "mmlu_fast"] * ours
    )
    assert said in (printed := capsys.readouterr().err) and bool(said) == bool(printed)


def asking(kind, arguments):
    return [Instance(kind, {}, own, 0) for own in arguments]


@pytest.mark.parametrize(
    ("own", "asked", "backend"),
    [
        ({"repetition_penalty": 3.0, "do_sample": True, "temperature": 0.7}, {}, {}),
        ({"max_new_tokens": 9}, {}, {}),
        ({"no_repeat_ngram_size": 1}, {}, {}),
        ({}, {"num_beams": 2}, {}),
        ({}, {"until": []}, {"think_end_token": "t"}),
    ],
)
def test_generation_follows_the_settings_that_hf_follows(llama, tokenizer, own, asked, backend):
    llama.generation_config.update(**own)
    shots, settings = " ".join(q.text for q in SAMPLE.examples["anatomy"]) * 2, {"until": ["s "], "max_gen_toks": 7}
    requests = asking("generate_until", [(f"{shots} {q.text}", settings | asked) for q in SAMPLE.questions])
    theirs = HFLM(llama, tokenizer=tokenizer, **backend).generate_until(requests)
    assert FastLM(llama, tokenizer, **backend).generate_until(requests) == theirs and len(set(theirs)) > 1


@pytest.mark.parametrize("options", [{"parallelize": True}, {"add_bos_token": True}])
def test_results_are_plain_tuples_even_across_a_join(llama_folder, options):
    with pytest.warns(UserWarning, match="one token spans"):
        found = FastLM(llama_folder, **options).loglikelihood(asking("loglikelihood", [("The follow", "ing")]))
    assert b"mmlu_fast" not in pickle.dumps(found) and found[0][0] < 0
