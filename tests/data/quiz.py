"""A few awkward questions, and writers for each format."""

import csv
import io
import json

from mmlu_fast.data import load_questions

HEADER = ["question", "A", "B", "C", "D", "answer"]
ROWS = [
    ["Which café drink, as a rule; has no coffee?", "Latte", "Mocha", "Tea", "None", "C"],
    ['What is the spy\'s "number"?', "007", "1/2", "1.50", "NA", "A"],
    [" Pick the even number:\nonly one is ", "3", " 5", "7", "12", "D"],
    ["Where is Zürich?", "Spain", "Switzerland", "Peru", "Peru", "B"],
]
EXPECTED = [(row[0], tuple(row[1:5]), "ABCD".index(row[5])) for row in ROWS]
DICTS = [{"question": text, "choices": list(choices), "answer": answer} for text, choices, answer in EXPECTED]


def content(questions):
    return [(question.text, question.choices, question.answer) for question in questions]


def read(data, **options):
    return content(load_questions(data, **options).questions)


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


def parquet(items):
    import pyarrow as pa
    import pyarrow.parquet as pq

    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(items), buffer)
    return buffer.getvalue()


def arrow_stream(items):
    import pyarrow as pa

    table, buffer = pa.Table.from_pylist(items), io.BytesIO()
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def workbook(sheets, formats=None):
    import openpyxl

    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
    book.save(buffer)
    return buffer.getvalue()
