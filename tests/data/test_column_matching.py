from contextlib import nullcontext

import pytest
from support.review_files import REVIEWS, ROWS, create_rows, format_csv, load_file, read_column, read_report, write_file

from modeling_hhrrs import UserInputError, load_reviews
from modeling_hhrrs.data.preparation import prepare_data
from modeling_hhrrs.data.read_options import ReadOptions
from modeling_hhrrs.reviews import FIELDS

# The columns of customer_id, product_id, text, summary, rating and time, and then the unused ones. Each unused column
# has the values of the field that it is listed under, so that only its name can exclude it.
LAYOUTS = {
    "Amazon 2014": (
        "reviewerID, asin, reviewText, summary, overall, unixReviewTime",
        {"customer_id": "reviewerName", "time": "reviewTime", "rating": "helpful"},
    ),
    "Amazon 2023": ("user_id, parent_asin, text, title, rating, timestamp", {"product_id": "asin"}),
    "Amazon US": (
        "customer_id, product_id, review_body, review_headline, star_rating, review_date",
        {"product_id": "review_id, product_title, product_parent, product_category", "rating": "helpful_votes"},
    ),
    "Amazon scraper": (
        "userId, productAsin, reviewDescription, reviewTitle, ratingScore, date",
        {"product_id": "variantAsin", "rating": "totalCategoryRatings, product_rating", "text": "description"},
    ),
    "Fine Food": ("UserId, ProductId, Text, Summary, Score, Time", {"customer_id": "Id, ProfileName"}),
    "Datafiniti": (
        "reviews.username, asins, reviews.text, reviews.title, reviews.rating, reviews.date",
        {"product_id": "id, name", "time": "reviews.dateAdded, reviews.dateSeen", "customer_id": "reviews.userCity"},
    ),
    "Judge.me": (
        "reviewer_email, product_id, body, title, rating, review_date",
        {"customer_id": "reviewer_name", "product_id": "product_handle", "text": "reply", "time": "reply_date"},
    ),
    "WooCommerce": (
        "comment_author_email, product_SKU, comment_content, title, rating, comment_date_gmt",
        {"customer_id": "user_id, comment_author, comment_ID", "product_id": "comment_post_ID", "time": "comment_date"},
    ),
    "Trustpilot": (
        "Review User Id, Product SKU, Review Content, Review Title, Review Stars, Review Created (UTC)",
        {
            "customer_id": "Review Username, Review User Email, Company Response Author, Reference Id",
            "text": "Company Response",
            "time": "Company Reply Date (UTC)",
        },
    ),
    "Yotpo": (
        "Reviewer Email, Product ID, Review Content, Review Title, Review Score, Review Creation Date",
        {
            "customer_id": "Reviewer Display Name",
            "product_id": "Product Title, Product URL, Product Handle, Order ID",
            "text": "Product Description, Comment Content",
            "rating": "Sentiment Score",
            "time": "Comment Date, Order Date",
        },
    ),
    "Spryker": (
        "customer_reference, abstract_product_sku, description, summary, rating, created_at",
        {"customer_id": "nickname", "product_id": "locale_name"},
    ),
    "Okendo": ("email, handle, body, title, rating, dateCreated", {"customer_id": "name", "time": "replyDateCreated"}),
    "Sephora": (
        "author_id, product_id, review_text, review_title, rating, submission_time",
        {"rating": "helpfulness, total_feedback_count", "product_id": "product_name, brand_name"},
    ),
    "Bazaarvoice": (
        "AuthorId, ProductId, ReviewText, Title, Rating, SubmissionTime",
        {"customer_id": "UserNickname", "time": "LastModeratedTime", "rating": "RatingRange"},
    ),
    "TripAdvisor": (
        "author_id, restaurant_name, review_full, title_review, rating_review, date",
        {"text": "review_preview", "product_id": "review_id, url_restaurant", "rating": "parse_count"},
    ),
    "Play Console": (
        "Author, Package Name, Review Text, Review Title, Star Rating, Review Submit Date and Time",
        {
            "customer_id": "Reviewer Language",
            "product_id": "App Version Name",
            "text": "Developer Reply Text",
            "time": "Review Last Update Date and Time, Developer Reply Date and Time",
        },
    ),
    "Play scraper": (
        "userName, appId, content, title, score, at",
        {"text": "replyContent", "time": "repliedAt", "rating": "thumbsUpCount", "product_id": "reviewId"},
    ),
    "Kaggle clothing": (
        "reviewer_username, Clothing ID, Customer Review, Title, User_Rating_Out_Of_5, Posted On",
        {"product_id": "Class Name", "rating": "Positive Feedback Count, Average Rating"},
    ),
    "Olist": (
        "customer_id, product_id, review_comment_message, review_comment_title, review_score, review_creation_date",
        {"time": "review_answer_timestamp"},
    ),
    "Flipkart": (
        "Reviewer Name, Product Name, Comment, CommentHead, Rate, Date",
        {"product_id": "Place", "rating": "Up Votes"},
    ),
    "Booking": (
        "Reviewed by, Hotel_Name, Review, Review Header, Reviewer_Score, Review_Date",
        {"rating": "Average_Score", "customer_id": "Reviewer_Nationality", "text": "Hotel Comment"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_known_layouts_need_no_flags(layout):
    header, unused_columns = LAYOUTS[layout]
    columns = dict(zip(FIELDS, header.split(", "), strict=True))
    # Reversed, the unused columns' values are valid but differ.
    rows = [
        {name: other[field] for field, names in unused_columns.items() for name in names.split(", ")}
        | {name: review[field] for field, name in columns.items()}
        for review, other in zip(REVIEWS, reversed(REVIEWS), strict=True)
    ]
    report = read_report(rows)
    report["columns"].pop("review_id", None)
    assert (report["columns"], report["warnings"]) == (columns, [])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Review ID": ["R7", "R9"], "id": [5, 8]}, "Review ID"),
        ({"comment_ID": [1, 2]}, "comment_ID"),
        ({"id": [5, 8]}, "id"),
        pytest.param({"id": [1, 2]}, None, id="row numbers"),
        pytest.param({"id": ["mug", "mug"]}, None, id="a product's"),
        pytest.param({"review_id": [1, 1]}, None, id="numbered within a product"),
    ],
)
def test_a_review_id_is_read_only_where_it_identifies_a_review(columns, expected):
    assert read_report(create_rows(**columns))["columns"].get("review_id") == expected


def test_explicit_columns_override_the_names(tmp_path):
    content = format_csv(["who", "item", "Prose, long", "Top", "rating", "date"], rows=ROWS)
    columns = {"customer_id": "WHO", "text": "Prose, long", "summary": "Top"}
    assert load_file(tmp_path / "a.csv", content, columns=columns) == REVIEWS


def test_nested_columns_are_matched_by_their_paths():
    rows = [{"text": "Fine", "ratings": {"overall": 4, "service": 2}, "author": {"id": "a1", "username": "ada"}}]
    assert read_report(rows)["columns"] == {"text": "text", "rating": "ratings.overall", "customer_id": "author.id"}
    assert read_column(rows, "rating", columns="rating=ratings.service") == [2]


@pytest.mark.parametrize(
    ("columns", "field", "expected"),
    [
        ({"email": ["", ""], "reviewer_name": ["Ada Lee", "Bo Kim"]}, "customer_id", ["Ada Lee", "Bo Kim"]),
        ({"product_id": [None, "N/A"], "product_handle": ["mug", "jug"]}, "product_id", ["mug", "jug"]),
        ({"user_id": [0, 0, 7], "email": ["a@x", "b@x", "c@x"]}, "customer_id", ["a@x", "b@x", "c@x"]),
        ({"user_id": [0, 0, 7], "user_name": ["a", "a", "c"]}, "customer_id", [None, None, "7"]),
        ({"review_title": ["", "", "Hot"], "title": ["Mug", "Mug", "Jug"]}, "summary", [None, None, "Hot"]),
        ({"Review Title": ["", ""], "title": ["Mug", "Jug"]}, "summary", [None, None]),
        ({"summary": ["", ""], "Review Title": ["Hot", "Cold"]}, "summary", ["Hot", "Cold"]),
        ({"title": ["Hot", "Cold"], "summary_generated": ["true", "false"]}, "summary", [None, "Cold"]),
        ({"title": ["Hot", "Cold"], "Summary Generated": ["t", "f"]}, "summary", [None, "Cold"]),
        ({"title": ["Blue kettle", "Tin mug"] * 3, "stars": [1, 2, 5, 5, 4, 3]}, "summary", [None] * 6),
        ({"rating": ["PG", "PG"], "score": [4, 2]}, "rating", [4, 2]),
        ({"stars": [4, 2], "overall": [4, 2]}, "rating", [4, 2]),
        ({"buyer": [True, False], "published": [1, 0]}, "customer_id", [None, None]),
        ({"buyer": [True, False], "published": [1, 0]}, "time", [None, None]),
    ],
)
def test_values_decide_between_columns(columns, field, expected):
    assert read_column(create_rows(**columns), field) == expected


def test_a_time_of_day_yields_to_a_date():
    assert read_report(create_rows(time=["10:32"], date=["2024-03-04"]))["columns"]["time"] == "date"


def test_later_files_keep_the_customer_column_of_the_first(tmp_path):
    write_file(tmp_path / "a.csv", "text,user_id,email\nOne,0,a@x\n")
    write_file(tmp_path / "b.csv", "text,user_id,email\nTwo,7,a@x\n")
    assert read_column(tmp_path, "customer_id") == ["a@x", "a@x"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("body,comment\na,b\n", "'body' or 'comment'"),
        ("text,stars,overall\na,1,2\n", "'stars' or 'overall'"),
        ("text,rating,review_rating\na,4.3,2\n", "'rating' or 'review_rating'"),
        ("Review,Full Review\nSuper!,It cools the room fast\n", "'Review' or 'Full Review'"),
        ("prose,stars\na,1\n", "no text column among 'prose', 'stars'"),
        ("Reply Content,stars\nThank you,1\n", "no text column"),
        ("Review,Summary\nSuper!,It cools the room fast\nBad,It broke in a week\n", "text=Summary,summary=Review"),
    ],
)
def test_an_uncertain_match_is_an_error_that_lists_the_columns(tmp_path, content, message):
    with pytest.raises(UserInputError, match=message):
        load_file(tmp_path / "a.csv", content)


@pytest.mark.parametrize(("columns", "message"), [("body=Text", "no field body"), ("text=Gone", "no column 'Gone'")])
def test_invalid_explicit_columns_are_refused(columns, message):
    with pytest.raises(UserInputError, match=message):
        load_reviews([{"text": "Fine"}], columns=columns)


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"Prose": "a", "Who": "b", "stars": 4}, {}, {"text": "Prose", "customer_id": "Who"}),
        ({"Prose": "a", "Who": "b", "Me": "c"}, {"columns": "customer_id=Me"}, {"text": "Prose", "customer_id": "Me"}),
        ({"body": "a", "stars": 4}, {}, {"text": "body", "rating": "stars"}),
    ],
)
def test_model_columns_apply_where_the_file_has_them(row, options, expected):
    assert read_report([row], model_columns="text=Prose,customer_id=Who,rating=", **options)["columns"] == expected


def test_columns_override_model_columns_when_merged():
    options = ReadOptions(columns="text=Body,time=", model_columns="text=Prose,rating=Mark")
    assert options.merge_columns() == "text=Body,rating=Mark,time="
    assert ReadOptions().merge_columns() is None


@pytest.mark.parametrize(
    ("name", "values", "may_hold_titles"),
    [
        ("Country", ["United States", "Peru"] * 10, False),
        ("Order", [f"A-{index}" for index in range(20)], False),
        ("Photo", [f"https://example.com/{'a' * index}" for index in range(20)], False),
        ("Shop reply", [f"Thank you, customer {index}" for index in range(20)], False),
        ("Kopf", [f"Sehr gut {index}" for index in range(20)], True),
        ("Kopf", ["Sehr gut", "Schlecht", *[""] * 18], True),
        ("Kopf", ["Gut", "Toll", "Naja", "Mies", "Super", *["Five Stars"] * 15], True),
    ],
)
def test_training_needs_a_summary_column_only_if_another_may_hold_titles(name, values, may_hold_titles):
    rows = [{"text": f"review number {index}", name: value} for index, value in enumerate(values)]
    with pytest.raises(UserInputError, match=name) if may_hold_titles else nullcontext():
        assert prepare_data(rows, required=("text", "summary")).report["kept"] == 20
