import pytest
from support.review_files import create_rows, read_column, read_report

from modeling_hhrrs import UserInputError, load_reviews
from modeling_hhrrs.data.preparation import prepare_data

TITLES = ["Roomy", "Damp", "Noisy", "Central", "Dated"]
BODIES = [f"We stayed for {count} nights." for count in range(2, 7)]
CONCATENATED = [f"{title}. {body}" for title, body in zip(TITLES, BODIES, strict=True)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"pros": "Fair pay.", "cons": "Night shifts."}, "Pros: Fair pay. Cons: Night shifts."),
        ({"Negative_Review": "Thin walls", "Positive_Review": "No Positive"}, "Negative: Thin walls"),
        ({"body": "A decent tent.", "pros": ["light", "dry"], "cons": None}, "A decent tent. Pros: light, dry"),
        ({"review": "Light, but damp.", "pros": "Light", "cons": "damp"}, "Light, but damp."),
        pytest.param({"text": "A decent tent.", "likes": 4, "dislikes": 1}, "A decent tent.", id="votes"),
        pytest.param({"text": "A decent tent.", "positive": "93%", "negative": "7%"}, "A decent tent.", id="shares"),
        ({"pros": "Light", "cons": "[]"}, "Pros: Light"),
    ],
)
def test_a_pair_of_parts_is_joined_by_default(row, expected):
    assert read_column([row], "text") == [expected]


def test_columns_joins_any_columns_also_for_a_model():
    rows = [{"Gut": "Ruhig", "Schlecht": "Kalt", "A+B": "Literal"}]
    assert read_column(rows, "text", columns="text=gut+schlecht") == ["Gut: Ruhig Schlecht: Kalt"]
    assert read_column(rows, "text", columns="text=A+B") == ["Literal"]
    assert read_report(rows, model_columns="text=Gut+Schlecht")["unused_columns"] == ["A+B"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [("text=a,text=b", "names a field twice"), ("summary=a+b", "only the text"), ("text=a+z", "no column 'z'")],
)
def test_an_invalid_join_is_refused(columns, message):
    with pytest.raises(UserInputError, match=message):
        load_reviews([{"text": "Fine", "a": "x", "b": "y"}], columns=columns)


def test_a_text_that_contains_its_title_yields_to_the_column_that_it_was_made_of():
    assert read_column(create_rows(text=CONCATENATED, title=TITLES, description=BODIES), "text") == BODIES


def test_a_text_that_contains_its_title_is_refused_for_training_unless_it_is_named():
    rows = create_rows(text=CONCATENATED, title=TITLES)
    with pytest.raises(UserInputError, match="contains its title"):
        prepare_data(rows, required=("text", "summary"))
    assert "contains its title" in read_report(rows)["warnings"][0]
    assert read_report(rows, columns="text=text")["warnings"] == []
