from support.factories import generate_reviews, write_jsonl


def write_predictions(path, correct_count, review_count=40, **columns):
    """Summaries that are exact for the first `correct_count` reviews, and wrong for the rest."""
    rows = [
        review | {"predicted_summary": review["summary"] if index < correct_count else "zzz"} | columns
        for index, review in enumerate(generate_reviews(review_count))
    ]
    return write_jsonl(path, rows)


def test_the_table_has_each_difference_from_the_first_file(cli, tmp_path):
    paths = write_predictions(tmp_path / "a.jsonl", 10), write_predictions(tmp_path / "b|c.jsonl", 21)
    baseline, other = cli("compare", *paths, "--json").json.values()
    assert (baseline["rouge1"], other["rouge1"]["difference"]) == ({"value": 25}, 27.5)
    assert "b\\|c.jsonl | 52.50 (+27.50 [" in cli("compare", *paths).out


def test_a_file_that_used_ratings_is_marked(cli, tmp_path):
    paths = [write_predictions(tmp_path / f"{used}.jsonl", 10, rating_used=used) for used in (False, True)]
    result = cli("compare", *paths, "--json")
    assert [entry.get("rating_used") for entry in result.json.values()] == [None, True]
    for text in result.err, cli("compare", *paths).out:
        assert "True.jsonl were chosen with the review's true rating" in text and "False.jsonl were" not in text


def test_files_of_different_reviews_are_refused(cli, tmp_path):
    paths = write_predictions(tmp_path / "a.jsonl", 10), write_predictions(tmp_path / "b.jsonl", 10, review_count=39)
    assert "different reviews" in cli("compare", *paths, fails=True).err
