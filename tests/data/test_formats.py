import datetime
import gzip
import io
import json
import sys

import pytest

from mmlu_fast.data import limits, load_questions
from mmlu_fast.errors import DataError, MissingExtraError, MMLUFastWarning, UsageError
from tests.data.quiz import (
    DICTS,
    EXPECTED,
    HEADER,
    ROWS,
    arrow_stream,
    delimited,
    json_lines,
    parquet,
    read,
    workbook,
)

CLEAN = delimited([HEADER, *ROWS])
SAME = {
    "clean.csv": CLEAN,
    "no-header.csv": delimited(ROWS),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "tabs.txt": delimited([HEADER, *ROWS], delimiter="\t"),
    "semicolons.csv": delimited(ROWS, delimiter=";"),
    "excel-hint.csv": "sep=|\n" + delimited(ROWS, delimiter="|"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "joined.csv": delimited([HEADER, *ROWS[:2]]) + "\ufeff" + delimited([HEADER, *ROWS[2:]]),
    "joined-no-header.csv": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
    "reordered.csv": delimited(row[::-1] for row in [[" Question", *(f"Option {n}" for n in "1234"), "KEY"], *ROWS]),
    "titled.csv": delimited([["My quiz, 2nd draft"], ["Author", "Me"], [], HEADER, *ROWS]),
    "sparse.csv": delimited([*row, "", ""] for row in [HEADER, [], *ROWS, [" "]]),
    "indexed.csv": delimited([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "list.csv": delimited([["question", "choices", "answer"], *([t, list(c), a] for t, c, a in EXPECTED)]),
    "array.csv": delimited(
        [["question", "choices", "answer"], *([t, f"[{' '.join(map(repr, c))}]", a] for t, c, a in EXPECTED)]
    ),
    "packed.jsonl.gz": gzip.compress(json_lines(DICTS).encode()),
    "array.json": json.dumps(DICTS, indent=2),
    "lines.json": json_lines(DICTS),
    "wrapped.json": json.dumps({"title": "Quiz", "tags": ["x"], "questions": DICTS}),
    "columns.json": json.dumps({key: [item[key] for item in DICTS] for key in DICTS[0]}),
    "pandas.json": json.dumps({key: dict(enumerate(item[key] for item in DICTS)) for key in DICTS[0]}),
    "lettered.json": json.dumps([{**d, "choices": dict(zip("DCBA", d["choices"][::-1], strict=True))} for d in DICTS]),
    "rows.json": json.dumps(ROWS),
    "quiz.parquet": parquet(DICTS),
    "quiz.arrow": arrow_stream(DICTS),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_questions(save, name):
    found = load_questions(save(SAME[name], name))
    assert [(q.subject, q.index, q.text, q.choices, q.answer) for q in found.questions] == [
        ("general_knowledge", index, *expected) for index, expected in enumerate(EXPECTED)
    ]
    assert (found.name, found.is_mmlu, found.examples, found.categories) == (name, False, {}, {})


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        ("My quiz\n\n" + delimited(ROWS), "line 1: 'My quiz' is taken for a title"),
        (delimited([[*HEADER, "intro"], *([*row, "On Mars, once"] for row in ROWS)]), "does not see column 'intro'"),
    ],
)
def test_guesses_and_omissions_are_announced(save, data, warning):
    with pytest.warns(MMLUFastWarning, match=warning):
        assert read(save(data)) == EXPECTED


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('Question, A, B, Answer\nWhy?, "x, y", z, b\n', [("Why?", ("x, y", "z"), 1)]),
        ("What does a lock take?,input,key,B\n", [("What does a lock take?", ("input", "key"), 1)]),
        ("Which?\t1,2,3,\t4,5,\tB\n", [("Which?", ("1,2,3,", "4,5,"), 1)]),
        ('"Hi" means?\tx\ty\tB\n', [('"Hi" means?', ("x", "y"), 1)]),
        ("question,A,B,C,answer\nQ,x,y,,B\nR,x,y,z,C\n", [("Q", ("x", "y"), 1), ("R", ("x", "y", "z"), 2)]),
        ('"one\r\n\ufefftwo",x,y,A\n', [("one\r\n\ufefftwo", ("x", "y"), 0)]),
        ('{"question": "Q", "choices": [1.50, 1e3], "answer": "A"}', [("Q", ("1.50", "1e3"), 0)]),
    ],
)
def test_cells_stay_as_meant(save, data, expected):
    assert read(save(data)) == expected


@pytest.mark.parametrize(
    ("data", "message", "option", "expected"),
    [
        (
            "Что это?,да,нет,A\n".encode("cp1251"),
            "--encoding",
            {"encoding": "cp1251"},
            [("Что это?", ("да", "нет"), 0)],
        ),
        ("Frage,Eins,Zwei,Richtig\nQ,x,y,B\n", "--header", {"header": True}, [("Q", ("x", "y"), 1)]),
        (
            "Richtig,Frage,Eins,Zwei\nB,Q,x,y\n",
            "--columns",
            {"columns": "question=Frage,choices=Zwei+Eins,answer=Richtig"},
            [("Q", ("y", "x"), 1)],
        ),
        (
            "question,A,B,answer,correct answer\nQ,x,y,A,B\n",
            "--columns",
            {"columns": {"answer": "Correct Answer"}},
            [("Q", ("x", "y"), 1)],
        ),
        (
            "question,Option A,Option B,Option C (if any),answer\nQ,x,y,,B\nR,x,y,z,A\n",
            r"--columns 'choices=Option A\+Option B\+Option C \(if any\)'",
            {"columns": "choices=Option A+Option B+Option C (if any)"},
            [("Q", ("x", "y"), 1), ("R", tuple("xyz"), 0)],
        ),
        ("Q~x~y~B\n", "--delimiter", {"delimiter": "~"}, [("Q", ("x", "y"), 1)]),
        ("1,x,y,z,B\n", "--no-header", {"header": False}, [("1", ("x", "y", "z"), 1)]),
        (
            "Q,x,y,B\nR,x,y,z,C\n",
            "--ragged-rows",
            {"ragged_rows": True},
            [("Q", ("x", "y"), 1), ("R", tuple("xyz"), 2)],
        ),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(save, data, message, option, expected):
    with pytest.raises(DataError, match=rf"quiz.csv, line \d.*{message}"):
        read(save(data))
    assert read(save(data), **option) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + "Q,w,x,y,z,E\n", "line 7: the answer 'E' names none of the 4 choices"),
        (CLEAN + "Q,w,x,y,A\n", "line 7: the answer is empty"),
        (CLEAN + ",w,x,y,z,A\n", "line 7: the question is empty"),
        (CLEAN + "Q,w,,y,z,A\n", "line 7: choice B is empty"),
        (CLEAN + "Q,w,,,,A\n", "line 7: a question needs 2 to 26 choices"),
        (CLEAN + "Q, really?,w,x,y,B,A\n", "line 7: 'A' is in column 7"),
        (CLEAN + '"Q,w,x,y,z,A\nR,w,x,y,z,A\n', "line 7: a quotation mark"),
        ('Q\tx\ty\tA\n"R\tx\ty\tA\n', "line 2: a quotation mark"),
        ("Q,x,y,z,A\n" + delimited(ROWS), "line 1: 5 cells where other rows have 6"),
        ("Q,w,x,y,z,A\n" + CLEAN, "line 1: this looks like a question"),
        ("biology,What is a cell?,x,y,A\n", "line 1: with no header the first column"),
        ("question,A,B,D,answer\nQ,x,y,z,A\n", "line 1: the choice columns"),
        ("question,A,B,answer,Answer\nQ,x,y,A,B\n", "line 1: two columns are called"),
        ("question,A,B\nQ,x,y\n", "line 1: no column for the answer"),
        (CLEAN.encode() + b"caf\xe9,w,x,y,z,A\n", "line 7: byte 0xe9"),
        (CLEAN + "Q\0,w,x,y,z,A\n", "line 7: a NUL byte"),
        ("x" * 100_001 + ",x,y,A\n", "line 1: a field is longer"),
        ("x" * 200_000 + ",x,y,A\n", "line 1: a field is longer"),
        ("", "holds no questions"),
        ('{"questions": []}', "holds no questions"),
        ("[[]]", "holds no questions"),
        (delimited([HEADER]), "holds no questions"),
        (json_lines(DICTS) + '{"question": "Q"\n{}\n', "line 5: not valid JSON"),
        (json_lines(DICTS) + "null\n", "line 5: expected a question"),
        (
            '[\n{"question": "Q", "choices": ["x", ["y"]], "answer": 0}]',
            "line 2, item 1: choice B must be text",
        ),
        ('{"question": "Q", "choices": ["x", "y"], "answer": 0, "answer": 1}', "'answer' twice"),
        ('{"question": "\\ud800", "choices": ["x", "y"], "answer": 0}', "surrogate"),
        (json.dumps([{"question": "Q", "choices": list(range(27)), "answer": "A"}]), "this has 27"),
        (json.dumps({"easy": DICTS, "hard": DICTS}), "several lists"),
        ("[" * 100_000, "nested too deeply"),
        (parquet(DICTS)[:-20], "not a readable Parquet"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged gzip"),
        (b"PK\x03\x04 and no more", "not a readable xlsx"),
        (b"\xd0\xcf\x11\xe0", "old or password-protected"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_files_are_refused_with_the_place(save, data, message):
    with pytest.raises(DataError, match=f"quiz.csv.*{message}"):
        read(save(data))


@pytest.mark.parametrize(
    ("text", "encoding", "line"),
    [
        ("Größe?", "cp1252", 301),
        ("这是什么?", "gbk", 301),
        ("Что?", "koi8-r", 301),
        ("这是什么?", "utf-16", 1),
        ("Why not?", "utf-16-be", 1),
    ],
)
def test_text_is_utf_8_unless_its_encoding_is_given(save, text, encoding, line):
    table = "Why?,x,y,A\n" * 300 + f"{text},x,y,B\n"
    assert read(save(table))[-1] == read(save(table.encode(encoding)), encoding=encoding)[-1] == (text, ("x", "y"), 1)
    with pytest.raises(DataError, match=f"line {line}: .*not UTF-8 text.*--encoding"):
        read(save(table.encode(encoding)))


def test_a_last_choice_that_pandas_took_for_a_missing_value_is_refused():
    pandas = pytest.importorskip("pandas")
    text = "question,A,B,C,answer\n" + "Why?,x,y,z,A\nHow?,x,y,z,B\n" * 10 + "Which?,x,y,None,A\n"
    with pytest.raises(DataError, match=r"item 21: the last choice is a missing value.*keep_default_na=False"):
        load_questions(pandas.read_csv(io.StringIO(text)))
    found = load_questions(pandas.read_csv(io.StringIO(text), keep_default_na=False))
    assert found.questions[-1].choices == ("x", "y", "None")


def test_a_rare_missing_last_choice_is_announced():
    with pytest.warns(MMLUFastWarning, match="item 21: the last choice is empty"):
        read([*DICTS * 5, {"question": "Q", "choices": ["x", "y", float("nan")], "answer": 0}])


def test_a_question_skipped_as_a_header_is_announced(save):
    with pytest.warns(MMLUFastWarning, match="line 1: this looks like a question"):
        assert read(save(delimited(ROWS)), header=True) == EXPECTED[1:]


@pytest.mark.parametrize("data", [CLEAN, json_lines(DICTS), parquet(DICTS), arrow_stream(DICTS)], ids=len)
def test_row_limit(save, monkeypatch, data):
    monkeypatch.setattr(limits, "ROWS", 3)
    with pytest.raises(DataError, match="limit of 3 rows"):
        read(save(data))


def test_size_limit_holds_before_reading_and_after_decompression(save, monkeypatch):
    path = save("")
    with path.open("wb") as sparse:
        sparse.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(DataError, match="limit of 256 MiB"):
        read(path)
    monkeypatch.setattr(limits, "FILE_BYTES", 20_000)
    long_rows = [{**DICTS[0], "question": "x" * 1000}] * 100
    for data in (gzip.compress(CLEAN.encode() * 1000), parquet(long_rows), workbook({"a": ROWS * 100})):
        assert len(data) < limits.FILE_BYTES
        with pytest.raises(DataError, match="more than the limit"):
            read(save(data))


def test_workbook_sheets(save):
    titled = [["Quiz"], [], *([None, *row] for row in [HEADER, *ROWS])]
    assert read(save(workbook({"Empty": [], "Quiz": titled}), "a.xlsx")) == EXPECTED
    with pytest.warns(MMLUFastWarning, match="only sheet 'Quiz'"):
        assert read(save(workbook({"Notes": [["Read me"]], "Quiz": ROWS}), "b.xlsx")) == EXPECTED
    two = save(workbook({"Quiz": ROWS[:3], "Shots": ROWS[3:]}), "c.xlsx")
    with pytest.raises(DataError, match=r"sheet \(--sheet\)"):
        read(two)
    with pytest.raises(UsageError, match="no sheet 'Other'"):
        read(two, sheet="Other")
    found = load_questions(two, sheet="quiz", shots_data=two, shots_sheet="Shots")
    assert (len(found.questions), found.examples["general_knowledge"][0].text) == (3, ROWS[3][0])


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (7, "000", "007"),
        (0.125, "0%", "13%"),
        (1.5, "0.00", "1.50"),
        (-1200, "#,##0", "-1,200"),
        (5, '"$"#,##0.00', "$5.00"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (datetime.date(2020, 1, 2), "yyyy-mm-dd", "2020-01-02"),
    ],
)
def test_workbook_cells_read_as_shown(save, value, number_format, shown):
    data = workbook({"Quiz": [["Q", "x", value, "A"]]}, {"C1": number_format})
    assert read(save(data, "quiz.xlsx")) == [("Q", ("x", shown), 0)]


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [
        (datetime.date(2020, 1, 2), "d-mmm", "became the date"),
        (0.5, "# ?/?", "is the number 0.5"),
        ("=1+1", "General", "formula with no saved result"),
        ("#NAME?", "General", "spreadsheet error"),
    ],
)
def test_workbook_cells_whose_text_is_lost_matter_only_where_needed(save, value, number_format, message):
    def book(last_column):
        rows = [["question", "answer", "A", "B", last_column], ["Q", "A", "x", "y", value]]
        return save(workbook({"Quiz": rows}, {"E2": number_format}), "quiz.xlsx")

    assert read(book("notes")) == [("Q", ("x", "y"), 0)]
    with pytest.raises(DataError, match=rf"row 2: choice C \(E2\).*{message}"):
        read(book("C"))


def test_a_workbook_names_the_extra_that_it_needs(save, monkeypatch):
    path = save(workbook({"Quiz": ROWS}), "quiz.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(MissingExtraError, match="xlsx"):
        read(path)


def test_python_objects(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(DICTS)
    frame = dataset.to_pandas()
    for data in (DICTS, iter(DICTS), dataset, dataset.data.table, frame, load_questions(DICTS).questions):
        assert read(data) == EXPECTED
    assert read(dataset.to_iterable_dataset()) == read(datasets.DatasetDict(train=dataset)) == EXPECTED
    assert read(dataset.select([2, 1])) == [EXPECTED[2], EXPECTED[1]]
    found = load_questions(datasets.DatasetDict(test=dataset.select([0, 1]), dev=dataset.select([1])))
    assert [shot.text for shot in found.examples["general_knowledge"]] == [ROWS[1][0]]
    # The one answer is 2, whose base only the label's names can tell.
    labelled = dataset.cast_column("answer", datasets.ClassLabel(names=list("ABCD"))).select([0])
    labelled.to_parquet(tmp_path / "labelled.parquet")
    assert read(labelled) == read(tmp_path / "labelled.parquet") == EXPECTED[:1]
    with pytest.raises(DataError, match="data, item 5: no column for the choices"):
        read([*DICTS, {"question": "Q", "answer": 0}])
