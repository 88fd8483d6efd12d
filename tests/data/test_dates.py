from datetime import datetime

import pytest
from support.review_files import REVIEWS, create_rows, format_csv, load_file, read_column

from modeling_hhrrs import UserInputError


@pytest.mark.parametrize(
    "date_format",
    [
        "%m/%d/%Y",
        "%d/%m/%y %H:%M",
        "%d.%m.%Y",
        "%B %d, %Y",
        "%Y/%m/%d",
        "%Y-%m-%d %H:%M:%S UTC",
        "Reviewed in Trinidad and Tobago on %B %d, %Y",
        "Reviewed in India 🇮🇳 on %d %B %Y",
        "Posted: %d/%m/%Y",
    ],
)
def test_date_formats(tmp_path, date_format):
    assert load_file(tmp_path / "a.csv", format_csv(date_format=date_format)) == REVIEWS


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Date of stay: April 2024"], [datetime(2024, 4, 1)]),
        (["45355", 45366.5, "2024-03-20"], [datetime(2024, 3, 4), datetime(2024, 3, 15, 12), datetime(2024, 3, 20)]),
        ([3600, 43200], [datetime(1970, 1, 1, 1), datetime(1970, 1, 1, 12)]),
        ([1709287200000, 0, "Unknown", "0000-00-00 00:00:00"], [datetime(2024, 3, 1, 10), None, None, None]),
    ],
)
def test_partial_numeric_and_missing_dates(values, expected):
    assert read_column(create_rows(date=values), "time") == expected


@pytest.mark.parametrize(("date_order", "month"), [("dmy", 2), ("mdy", 1)])
def test_date_order_resolves_ambiguous_dates(date_order, month):
    assert read_column(create_rows(date=["01/02/2024"]), "time", date_order=date_order)[0].month == month


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["2024-03-04"] * 200 + ["01/02/2024"], "row 201: .*ambiguous.*--date_order"),
        (["13/02/2024", "02/13/2024"], "row 2: .*day first"),
        (["last week"], "row 1: 'last week' is not a date.*--columns time="),
        (["2024-03-04", "2024-03-05", "5"], "row 3: '5' is not a date"),
    ],
)
def test_the_error_for_an_invalid_date_names_its_row(values, message):
    with pytest.raises(UserInputError, match=message):
        read_column(create_rows(date=values), "time")
