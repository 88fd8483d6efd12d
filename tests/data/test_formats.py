import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.review_files import REVIEWS, ROWS, format_csv, load_file

from modeling_hhrrs import UserInputError
from modeling_hhrrs.review_cleaning import MAX_FIELD_LENGTH
from modeling_hhrrs.reviews import FIELDS


def create_workbook(sheets, hidden_sheet=None):
    workbook, stream = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == hidden_sheet else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(stream)
    return stream.getvalue()


def create_parquet():
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(REVIEWS), stream)
    return stream.getvalue()


def create_archive():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("export/a.csv", format_csv(rows=ROWS[:1]))
        archive.writestr("export/b.csv", format_csv(rows=ROWS[1:]))
    return stream.getvalue()


JSON_LINES = "".join(json.dumps(review, default=str) + "\n" for review in REVIEWS)
FILES = {
    "plain.csv": format_csv(),
    "bom-crlf.CSV": "\ufeff" + format_csv(lineterminator="\r\n"),
    "utf-16.csv": format_csv().encode("utf-16"),
    "utf-16-be.jsonl.gz": gzip.compress(f"\ufeff{JSON_LINES}".encode("utf-16-be")),
    "semicolons.csv": format_csv(delimiter=";").replace(";4;", ";4,0;"),
    "upper.csv": format_csv([f" {name.upper()} " for name in FIELDS]),
    "blank-rows.csv": format_csv().replace("\n", "\n\n,,,,,\n"),
    "title.csv": "Review\nExported today, by us\n\n" + format_csv(),
    "repeated-extra-column.csv": format_csv().replace("\n", ",note,note\n"),
    "unrated.csv": format_csv().replace(",,,2015", ",,Null,2015").replace("\n,0043", "\nAmazon Customer,0043"),
    "quoted.tsv": format_csv(delimiter="\t"),
    "bare-quotes.tsv": format_csv(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
    "lines.json": JSON_LINES,
    "array.json": json.dumps(REVIEWS, default=str, indent=2),
    "cr.json": json.dumps({"reviews": REVIEWS}, default=str, indent=2).replace("\n", "\r"),
    "wrapper.json": json.dumps({"count": 3, "reviews": REVIEWS}, default=str),
    "capitalized-wrapper.json": json.dumps({"Title": "Shop", "Rating": 4.3, "Reviews": REVIEWS}, default=str),
    "api-response.json": json.dumps({"message": "ok", "Data": REVIEWS}, default=str, indent=2),
    "compressed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "compressed.csv.bz2": bz2.compress(format_csv().encode()),
    "compressed.csv.xz": lzma.compress(format_csv().encode()),
    "compressed.jsonl.zst": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "two-files.zip": create_archive(),
    "workbook.xlsx": create_workbook({"Notes": [["About this export"]], "Data": [["Our reviews"], [], FIELDS, *ROWS]}),
    "hidden-sheet.xlsx": create_workbook({"Old": [FIELDS, [1, 2, "Withdrawn"]], "New": [FIELDS, *ROWS]}, "Old"),
    "totals-sheet.xlsx": create_workbook({"Totals": [["Product", "Rating"], ["Mug", 4.5]], "All": [FIELDS, *ROWS]}),
    "table.parquet": create_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_reviews(tmp_path, name):
    assert load_file(tmp_path / name, FILES[name]) == REVIEWS


@pytest.mark.parametrize("content", [format_csv().encode("cp1252"), format_csv().encode("utf-8-sig")])
def test_encoding_applies_to_files_without_a_byte_order_mark(tmp_path, content):
    assert load_file(tmp_path / "a.csv", content, encoding="cp1252") == REVIEWS


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(UserInputError, match=f"encoding must be .* got '{encoding}'"):
        load_file(tmp_path / "a.csv", format_csv(), encoding=encoding)


def test_xlsx_escapes_are_decoded(tmp_path):
    workbook = create_workbook({"Data": [["text"], ["One line._x000D_\nAnother."]]})
    assert load_file(tmp_path / "a.xlsx", workbook)[0]["text"] == "One line. Another."


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('rating\ttext\n1\t"It opens\n2\tplain\n3\tcloses at 12"\n', ['"It opens', "plain", 'closes at 12"']),
        ('rating\ttext\n1\t"two\nlines"\n', ["two lines"]),
    ],
)
def test_quoting_of_a_tsv_file_is_inferred(tmp_path, content, expected):
    assert [review["text"] for review in load_file(tmp_path / "a.tsv", content)] == expected


@pytest.mark.parametrize("text_length", [10, MAX_FIELD_LENGTH // 2])
def test_reviews_inherit_the_product_id_of_their_wrapper(tmp_path, text_length):
    reviews = [{"Content": letter * text_length} for letter in "abc"]
    document = json.dumps({"Reviews": reviews, "HotelInfo": {"HotelID": "h7", "Rating": 4.5}}, indent=1)
    loaded = load_file(tmp_path / "a.json", document)
    assert [(review["product_id"], review["rating"]) for review in loaded] == [("h7", None)] * 3


def test_a_review_with_a_list_of_items_is_not_a_wrapper(tmp_path):
    assert load_file(tmp_path / "a.jsonl", '{"body": "Fine", "items": [{"text": "Mug"}]}')[0]["text"] == "Fine"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "text,rating\n", "empty"),
        ("a.jsonl", "\n", "empty"),
        ("a.jsonl.gz", FILES["compressed.jsonl.gz"][:-20], "truncated"),
        ("a.jsonl.zst", FILES["compressed.jsonl.zst"][:-20], "truncated"),
        ("a.zip", FILES["two-files.zip"][:-30], "truncated"),
        ("a.xlsx", FILES["workbook.xlsx"][:-30], "truncated"),
        ("a.parquet", FILES["table.parquet"][:-30], "truncated"),
        ("a.jsonl", JSON_LINES + '{"text": "cut\n', "line 4 is not valid JSON"),
        ("a.jsonl", JSON_LINES + '{"text": \n', "line 4 is not valid JSON"),
        ("a.jsonl", JSON_LINES + "7\n", "line 4: a review is an object"),
        ("a.csv", 'rating,text\n1,"two\nlines"\n2,a,b\n', "line 4 has 3 cells"),
        ("a.csv", 'rating,text\n1,fine\n2,"never closed\n3,lost\n', "line 3 is malformed"),
        ("a.csv", "text,text\na,b\n", "more than one column named 'text'"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8.*--encoding"),
        ("a.csv", "text\n" + "x" * 1_000_001, "line 2.*limit"),
        ("a.jsonl", json.dumps({"text": "x" * 1_000_001}), "line 1.*limit"),
        ("a.csv", "text," + "x" * 1_000_000 + ",rating\na,b,1", "line 1.*header's limit"),
        ("a.pdf", "x", "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_error_for_an_invalid_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserInputError, match=f"(?s){message}"):
        load_file(tmp_path / name, content)
