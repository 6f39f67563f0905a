import socket
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from mmlu_fast.data import limits, load_questions
from mmlu_fast.data.identity import digest
from mmlu_fast.data.rows import Row
from mmlu_fast.data.sources import hub as hub_module
from mmlu_fast.data.sources.family import MMLU, find_member
from mmlu_fast.data.subjects import mmlu_subjects
from mmlu_fast.errors import DataError, MMLUFastWarning, UsageError
from tests.data.quiz import DICTS, EXPECTED, ROWS, arrow_stream, content, delimited, parquet, read

OLD, NEW = "a" * 40, "b" * 40
# No answer is 0, so only knowing the data set settles the base.
SHOTS = [{"question": "Which?", "subject": "anatomy", "choices": list("wxyz"), "answer": 1}]
TEST = [{**item, "subject": "anatomy"} for item in DICTS]
MMLU_FILES = {
    "all/test-00000-of-00002.parquet": parquet(TEST[:1]),
    "all/test-00001-of-00002.parquet": parquet(TEST[1:]),
    "all/dev-00000-of-00001.parquet": parquet(SHOTS),
    "all/validation-00000-of-00001.parquet": parquet(TEST[:2]),
    "all/auxiliary_train-00000-of-00001.parquet": b"large",
    "anatomy/test-00000-of-00001.parquet": parquet(TEST),
    "dataset_infos.json": "{}",
    "data.tar": b"large",
}


def publish(hub, repo, files):
    hub.publish(repo, find_member(repo).pinned, files)
    return repo


@pytest.fixture
def dead_end(monkeypatch, allowed_addresses):
    """Points the client at a port of ours that refuses connections, or takes them and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        allowed_addresses.add(port.getsockname())

        def cut(silent=False):
            if silent:
                port.listen()
            monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port.getsockname()[1]}")

        yield cut


def test_only_registered_servers_can_be_reached(hub, allowed_addresses):
    allowed_addresses.clear()
    with pytest.raises(pytest.fail.Exception, match="tried to reach"):
        load_questions()
    assert not hub.requests


def test_default_is_the_pinned_mmlu_and_fetches_only_what_it_reads(hub):
    publish(hub, "cais/mmlu", MMLU_FILES)
    hub.publish("cais/mmlu", NEW, {})
    found = load_questions()
    assert content(found.questions) == EXPECTED
    assert content(found.examples["anatomy"]) == [("Which?", tuple("wxyz"), 1)]
    assert (found.name, found.source) == ("MMLU", f"cais/mmlu@{MMLU.pinned}")
    assert found.is_mmlu and not found.is_whole_test
    assert hub.downloads() == sorted(list(MMLU_FILES)[:3])
    hub.requests.clear()
    assert load_questions() == load_questions(found.source) == found
    assert not hub.requests
    assert read("cais/mmlu", split="val") == EXPECTED[:2]


@pytest.mark.parametrize("how", ["refused", "silent", "offline", "failing"])
def test_without_the_hub_the_cache_serves_and_anything_else_fails_quickly(hub, dead_end, monkeypatch, how):
    publish(hub, "cais/mmlu", MMLU_FILES)
    before = load_questions(data_revision="main")
    monkeypatch.setattr(hub_module, "TIMEOUT_SECONDS", 0.2)
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif how == "failing":
        hub.failure = 503
    else:
        dead_end(silent=how == "silent")
    start = time.monotonic()
    assert load_questions(data_revision="main") == before
    for arguments in ({"split": "validation"}, {"data": "openai/MMMLU"}):
        with pytest.raises(DataError, match=r"cannot be reached.*--data"):
            load_questions(**arguments)
    assert time.monotonic() - start < 8


def test_what_the_hubs_own_client_downloaded_serves_offline(hub, monkeypatch):
    publish(hub, "cais/mmlu", MMLU_FILES)
    snapshot_download("cais/mmlu", repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read("cais/mmlu") == EXPECTED


def test_a_cache_without_a_listing_serves_only_what_it_is_seen_to_have(hub, monkeypatch):
    def cache(name, repo="cais/mmlu"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        hf_hub_download(repo, name, repo_type="dataset")  # which keeps no listing
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    publish(hub, "cais/mmlu", MMLU_FILES)
    first_shard, second_shard, dev = list(MMLU_FILES)[:3]
    cache(first_shard)
    with pytest.raises(DataError, match="one of 2 shards, and only 1"):
        read("cais/mmlu", subjects="anatomy")
    cache(second_shard)
    with pytest.raises(DataError, match="the cache lacks its dev split"):
        read("cais/mmlu", subjects="anatomy")
    cache(dev)
    assert read("cais/mmlu", subjects="anatomy") == EXPECTED
    for subjects, missing in ((None, 56), ("stem", 18)):
        with pytest.raises(DataError, match=f"lacks {missing} subject.* of its test split.*--data-as-is"):
            read("cais/mmlu", subjects=subjects)
    with pytest.raises(DataError, match=r"lacks 5 subject.* of its dev split"):
        load_questions("sample", shots_data="cais/mmlu")

    hub.publish("us/quiz", OLD, {"test.csv": delimited(ROWS), "dev.csv": delimited(ROWS[:1])})
    cache("test.csv", "us/quiz")
    with pytest.raises(DataError, match="nothing shows that the cache has all of it"):
        read("us/quiz")
    assert read("us/quiz", data_as_is=True) == read("cais/mmlu", data_as_is=True) == EXPECTED


@pytest.mark.parametrize("repo", ["us/empty", "us/absent"])
def test_a_failed_load_leaves_a_sound_cache(hub, repo):
    hub.publish("us/empty", OLD, {})
    Path(constants.HF_HUB_CACHE).mkdir()
    with pytest.raises(DataError):
        load_questions(repo)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_a_branch_moves_and_a_commit_does_not(hub):
    hub.publish("us/quiz", OLD, {"test.csv": delimited(ROWS)})
    assert load_questions("us/quiz").source == f"us/quiz@{OLD}"
    hub.publish("us/quiz", NEW, {"test.csv": delimited(ROWS[:1])})
    assert read("us/quiz") == EXPECTED[:1]
    assert read("us/quiz", data_revision=OLD) == EXPECTED
    assert not load_questions("us/quiz").is_mmlu
    with pytest.raises(DataError, match=r"no revision 'v9'.*--data-revision"):
        load_questions("us/quiz", data_revision="v9")
    with pytest.raises(DataError, match="us/quizz is neither a local path nor"):
        load_questions("us/quizz")


def test_a_mirror_without_the_pinned_commit_is_read_with_a_warning(hub):
    hub.publish("cais/mmlu", NEW, MMLU_FILES)
    with pytest.warns(MMLUFastWarning, match="lacks the usual revision"):
        assert load_questions().source == f"cais/mmlu@{NEW}"
    with pytest.raises(DataError, match="no revision"):
        load_questions(data_revision=OLD)


def test_configurations_are_not_mixed(hub):
    hub.publish("us/quiz", OLD, {"easy/test.csv": delimited(ROWS[:1]), "hard/test.csv": delimited(ROWS[1:])})
    with pytest.raises(DataError, match="two versions"):
        load_questions("us/quiz")
    assert read("us/quiz/hard") == EXPECTED[1:]


def test_an_oversized_file_is_not_fetched(hub, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 100)
    with pytest.raises(DataError, match="limit"):
        load_questions(publish(hub, "cais/mmlu", MMLU_FILES))
    assert not hub.downloads()


def test_mmlu_pro(hub):
    def row(number, options, answer, category):
        extra = {
            "question_id": number,
            "answer_index": "ABCDEFGHIJ".index(answer),
            "cot_content": "",
            "src": "x",
        }
        return {"question": f"Q{number}", "options": options, "answer": answer, "category": category, **extra}

    test = [row(1, list("qrstuvwxyz"), "J", "philosophy"), row(2, ["x", " y", "z"], "B", "computer science")]
    validation = [row(3, ["x", "y", "z", "N/A", "N/A"], "C", "philosophy")]
    files = {"data/test-00000-of-00001.parquet": test, "data/validation-00000-of-00001.parquet": validation}
    repo = publish(hub, "TIGER-Lab/MMLU-Pro", {name: parquet(rows) for name, rows in files.items()})
    found = load_questions(repo)
    assert content(found.questions) == [("Q2", tuple("xyz"), 1), ("Q1", tuple("qrstuvwxyz"), 9)]
    assert content(found.examples["philosophy"]) == [("Q3", tuple("xyz"), 2)]
    assert (found.name, found.is_mmlu, found.categories) == ("MMLU-Pro", False, {})
    assert len(read(repo, subjects="computer_science")) == 1
    assert load_questions(repo, split="validation").split == "dev"


def test_mmlu_redux(hub):
    verdicts = ["wrong_groundtruth", "ok", "expert", "ok"]
    rows = [
        {**item, "error_type": verdict, "correct_answer": "1", "potential_reason": None}
        for item, verdict in zip(DICTS, verdicts, strict=True)
    ]
    files = {"anatomy/data-00000-of-00001.arrow": arrow_stream(rows), "anatomy/state.json": "{}"}
    repo = publish(hub, "edinburgh-dawg/mmlu-redux-2.0", files)
    everything = load_questions(repo)
    assert (content(everything.questions), everything.examples, everything.is_mmlu) == (EXPECTED, {}, False)
    sound = load_questions(repo, sound_only=True, shots_data=publish(hub, "cais/mmlu", MMLU_FILES))
    assert [(question.subject, question.index) for question in sound.questions] == [
        ("anatomy", 1),
        ("anatomy", 3),
    ]
    assert (sound.name, sound.examples["anatomy"][0].text) == ("MMLU-Redux 2.0 (sound questions)", "Which?")
    assert read(repo, sound_only=True, limit=1) == [EXPECTED[1]]
    with pytest.raises(DataError, match="has no dev split"):
        load_questions("sample", shots_data=repo)


def test_global_mmlu_and_mmmlu(hub):
    def global_file(text, last):
        options = {"option_a": "x", "option_b": "y", "option_c": "z", "option_d": last}
        return parquet(
            [
                {
                    "subject": "anatomy",
                    "subject_category": "Medical",
                    "question": text,
                    **options,
                    "answer": "D",
                }
            ]
        )

    files = {
        f"{language}/{split}-00000-of-00001.parquet": global_file(f"{language} {split}", last)
        for language, last in (("de", "w"), ("fil", None), ("zh", "w"))
        for split in ("dev", "test")
    }
    global_mmlu = publish(hub, "CohereLabs/Global-MMLU", files)
    with pytest.raises(UsageError, match=r"language \(--language\), one of: de, fil, zh"):
        load_questions(global_mmlu)
    found = load_questions("CohereForAI/Global-MMLU", language="DE")
    assert (found.name, found.questions[0].text) == ("Global-MMLU (de)", "de test")
    assert all(name.startswith("de/") for name in hub.downloads())
    with pytest.warns(MMLUFastWarning, match="empty choice is read as 'None'"):
        assert read(global_mmlu, language="fil") == [("fil test", ("x", "y", "z", "None"), 3)]

    subjects = ["anatomy", "anatomy_test.csv_de-DE.csv", "anatomy_test-de-DE.csv", "anatomy_test"]
    rows = [[i, *row, subject] for i, (row, subject) in enumerate(zip(ROWS, subjects, strict=True))]
    table = delimited([["", "Question", *"ABCD", "Answer", "Subject"], *rows])
    mmmlu = publish(hub, "openai/MMMLU", {"test/mmlu_DE-DE.csv": table, "test/mmlu_PT-BR.csv": "unread"})
    found = load_questions(mmmlu, language="de_DE", shots_data=global_mmlu)
    assert (content(found.questions), found.categories) == (EXPECTED, {"anatomy": "stem"})
    assert (found.name, found.examples["anatomy"][0].text) == ("MMMLU (DE-DE)", "de dev")
    assert not load_questions(mmmlu, language="de").examples
    with pytest.raises(UsageError, match="has no 'pt-PT'"):
        load_questions(mmmlu, language="pt-PT")


def test_options_for_own_files_leave_mmlu_alone(hub, save):
    publish(hub, "cais/mmlu", MMLU_FILES)
    own = save("question;A;B;C;answer;subject\nQ;x;y;z;2;anatomy\n")
    found = load_questions(own, answer_base=1, delimiter=";", shots_data="cais/mmlu")
    assert (found.questions[0].answer, found.examples["anatomy"][0].answer) == (1, 1)
    with pytest.raises(UsageError, match=r"answer_base \(--answer-base\) does not apply to MMLU"):
        load_questions(answer_base=1)


def test_the_real_questions_in_the_hubs_layout(hub, shared):
    local = load_questions(shared / "mmlu")
    splits = {"test": local.questions, "dev": [shot for shots in local.examples.values() for shot in shots]}
    files = {
        f"all/{split}-00000-of-00001.parquet": parquet(
            [{"question": q.text, "subject": q.subject, "choices": q.choices, "answer": q.answer} for q in rows]
        )
        for split, rows in splits.items()
    }
    found = load_questions(publish(hub, "cais/mmlu", files))
    assert (found.questions, found.examples, found.is_whole_test) == (local.questions, local.examples, True)
    assert not load_questions(limit=1000).is_whole_test


def test_only_the_chosen_subjects_rows_of_mmlu_are_checked(hub, monkeypatch):
    rows = tuple(Row("", None, text, choices, answer, None) for text, choices, answer in EXPECTED)
    unanswerable = {**TEST[0], "subject": "virology", "answer": 9}
    publish(hub, "cais/mmlu", MMLU_FILES | {"all/test-00000-of-00002.parquet": parquet([unanswerable, *TEST[:1]])})
    with pytest.raises(DataError, match="row 1: the answer '9'"):
        load_questions(subjects="anatomy")  # these are not MMLU's questions, so the whole split is read
    monkeypatch.setitem(mmlu_subjects()["anatomy"].digests, "test", digest(rows))
    found = load_questions(subjects="anatomy")
    assert content(found.questions) == EXPECTED
    assert found.reading.startswith(f"{len(TEST) + 1} test rows")
