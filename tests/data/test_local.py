import csv
import io
import os
import shutil
import tarfile
import threading
import zipfile

import pytest

from mmlu_fast.data import limits, load_questions
from mmlu_fast.data.identity import digest
from mmlu_fast.data.rows import Row
from mmlu_fast.data.sources import source
from mmlu_fast.data.subjects import mmlu_subjects
from mmlu_fast.errors import DataError, MMLUFastWarning, UsageError
from tests.data.quiz import DICTS, EXPECTED, ROWS, content, delimited, json_lines, read


@pytest.fixture
def folder(save, tmp_path):
    """The authors' layout, with the clutter that downloads and copies bring."""
    for subject in ("virology", "anatomy"):
        save(delimited(ROWS[:3]), f"data/test/{subject}_test.csv")
        save(delimited(ROWS[3:]), f"data/dev/{subject}_dev.csv")
    save(delimited(ROWS[1:2]), "data/val/anatomy_val.csv")
    for name in ("README.txt", "auxiliary_train/race.csv", "test/._anatomy_test.csv", "test/.DS_Store"):
        save(b"\0", f"data/{name}")
    return tmp_path / "data"


def test_the_authors_layout_alone_is_not_mmlu(folder):
    found = load_questions(folder)
    assert [(q.subject, q.index) for q in found.questions] == [
        (s, i) for s in ("anatomy", "virology") for i in range(3)
    ]
    assert content(found.questions) == EXPECTED[:3] * 2
    assert content(found.examples["virology"]) == EXPECTED[3:]
    assert (found.name, found.is_mmlu, found.is_whole_test) == ("data", False, False)
    assert read(folder, split="validation") == read(folder, split="val") == EXPECTED[1:2]
    assert load_questions(folder / "test").questions == found.questions
    assert load_questions(folder / "test/anatomy_test.csv").questions == found.questions[:3]
    with pytest.raises(UsageError, match=r"no split 'tset'.*'test'"):
        load_questions(folder, split="tset")


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "zip"])
def test_archives_read_like_their_folder_and_write_nothing(folder, tmp_path, kind):
    expected = load_questions(folder)
    archive = shutil.make_archive(str(tmp_path / "packed"), kind, tmp_path, "data")
    shutil.rmtree(folder)
    found = load_questions(archive)
    assert (found.questions, found.examples) == (expected.questions, expected.examples)
    assert [str(path) for path in tmp_path.iterdir()] == [archive]


def test_a_tar_cut_between_members_is_refused(folder, tmp_path, save):
    archive = shutil.make_archive(str(tmp_path / "packed"), "tar", tmp_path, "data")
    with tarfile.open(archive) as tar:
        end = tar.getmember("data/test/virology_test.csv").offset
    with pytest.raises(DataError, match="cut short"):
        read(save((tmp_path / "packed.tar").read_bytes()[:end], "cut.tar"))


@pytest.mark.parametrize("limit", ["FILE_BYTES", "ARCHIVE_BYTES", "ENTRIES"])
def test_archive_limits(save, monkeypatch, limit):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in ("a_test.csv", "b_test.csv"):
            archive.writestr(name, delimited(ROWS))
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(DataError, match="more than the limit"):
        read(save(buffer.getvalue(), "quiz.zip"))


def test_no_file_is_passed_over_or_read_twice_silently(folder, save):
    old = save("old", "data/test/nutrition_test.xls")
    with pytest.warns(MMLUFastWarning, match="nutrition_test.xls"):
        read(folder)
    old.unlink()
    copy = save(delimited(ROWS), "data/test/anatomy_test (1).csv")
    with pytest.raises(DataError, match=r"anatomy_test \(1\).csv looks like a copy of .*anatomy_test.csv"):
        read(folder)
    with pytest.warns(MMLUFastWarning, match=r"anatomy_test \(1\).csv, line 1: no subject"):
        assert len(read(folder, data_as_is=True)) == 10
    copy.unlink()
    save(json_lines(DICTS), "data/test/anatomy_test.jsonl")
    with pytest.raises(DataError, match="two versions"):
        read(folder)


def test_folders_are_subjects_once_they_are_named_as_such(save, tmp_path):
    for subject, at in (("law", 0), ("art", 1), ("music", 0)):
        save(delimited(ROWS[at : at + 1]), f"exam/{subject}/test-00000-of-00001.csv")
        save(delimited(ROWS[at + 2 : at + 3]), f"exam/{subject}/dev/0000.csv")
    with pytest.raises(DataError, match=r"two versions.*list them in subjects \(--subjects\)"):
        read(tmp_path / "exam")
    found = load_questions(tmp_path / "exam", subjects="Law,art")
    assert [question.subject for question in found.questions] == ["art", "law"]
    assert content(found.questions) == [EXPECTED[1], EXPECTED[0]]
    assert {name: content(shots) for name, shots in found.examples.items()} == {
        "law": EXPECTED[2:3],
        "art": EXPECTED[3:4],
    }


def test_a_broken_row_names_its_file_and_line(folder, save):
    save(delimited([*ROWS, ["Q", "w", "x", "y", "A"]]), "data/test/virology_test.csv")
    with pytest.raises(DataError, match=r"virology_test.csv, line 6"):
        read(folder)


def test_missing_paths_are_not_taken_for_hub_names(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for data, message in (("data/tets", "'test'"), ("samples", "'sample'"), ("other/quiz.csv", "owner/name")):
        with pytest.raises(DataError, match=f"no file or folder.*{message}"):
            read(data)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(delimited(ROWS).encode(),), daemon=True).start()
    assert read(pipe) == EXPECTED


def test_the_real_questions_are_read_to_the_byte(shared):
    found = load_questions(shared / "mmlu", scheme="original")
    assert (found.name, found.is_mmlu, found.is_whole_test, len(found.questions)) == (
        "MMLU",
        True,
        True,
        14_042,
    )
    shots = [shot for group in found.examples.values() for shot in group]
    for split, questions in (("test", found.questions), ("dev", shots)):
        rows = []
        for path in sorted((shared / "mmlu" / split).glob("*.csv")):
            rows += csv.reader(io.StringIO(path.read_bytes().decode(), newline=""))
        assert [[q.text, *q.choices, "ABCD"[q.answer]] for q in questions] == rows
    listed = list(csv.DictReader((shared / "mmlu/subjects.csv").read_text().splitlines()))
    assert found.categories == {row["subject"]: row["category"] for row in listed}
    assert found.subcategories == {row["subject"]: row["subcategory"] for row in listed}


def test_mmlu_is_known_by_its_content(shared):
    part = load_questions(shared / "mmlu", subjects="anatomy,virology")
    assert part.is_mmlu and not part.is_whole_test
    assert load_questions(shared / "mmlu", split="dev").is_mmlu
    assert load_questions(part.questions).is_mmlu
    with pytest.warns(MMLUFastWarning, match="not reported as MMLU.*virology"):
        assert not load_questions(part.questions[:-1]).is_mmlu


def test_a_file_that_changes_is_read_again(tmp_path):
    path = tmp_path / "quiz.csv"
    for answer in (0, 1, 0):
        path.write_text(f"question,A,B,answer\nWhich?,x,y,{'AB'[answer]}\n")
        assert load_questions(path).questions[0].answer == answer


@pytest.fixture
def files_read(monkeypatch):
    """The names of the files whose rows are read and checked."""
    names, read_rows = [], source.read_rows

    def noting(records, name, *rest):
        names.append(os.path.basename(name))
        return read_rows(records, name, *rest)

    monkeypatch.setattr(source, "read_rows", noting)
    return names


@pytest.fixture
def mmlu_folder(folder, monkeypatch):
    """`folder`, with its anatomy taken for MMLU's own."""
    rows = tuple(Row("", None, text, choices, answer, None) for text, choices, answer in EXPECTED[:3])
    monkeypatch.setitem(mmlu_subjects()["anatomy"].digests, "test", digest(rows))
    return folder


def test_chosen_subjects_of_mmlu_cost_only_their_own_files(mmlu_folder, files_read):
    found = load_questions(mmlu_folder, subjects="anatomy")
    assert files_read == ["anatomy_test.csv", "anatomy_dev.csv"]
    assert found.is_mmlu and found.reading.startswith("6 test rows")
    assert found == load_questions(mmlu_folder, subjects="anatomy", delimiter=",")  # which has every file read
    assert "virology_test.csv" in files_read


def test_chosen_subjects_that_are_not_mmlus_are_judged_beside_the_rest(folder, save):
    for subject in ("anatomy", "virology"):  # two answers of A may be chance, and four are not
        save(delimited([[f"Which of {subject} {n}?", *"wxyz", "A"] for n in range(2)]), f"data/test/{subject}_test.csv")
    found = load_questions(folder, subjects="anatomy")
    assert "shuffled" in found.reading
    assert found.questions == load_questions(folder).questions[:2]


def test_a_chosen_subject_is_found_in_a_file_named_for_another(mmlu_folder, save):
    save("question,A,B,C,subject,answer\nWhich?,x,y,z,anatomy,B\n", "data/test/virology_test.csv")
    found = load_questions(mmlu_folder, subjects="anatomy")
    assert (len(found.questions), found.is_mmlu) == (4, False)
