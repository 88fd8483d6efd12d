"""benchmarks/pgraphrag.py, on generated files in the benchmark's layout."""

import json
import runpy

import pandas as pd
import pytest
from support.factories import ROOT, generate_reviews

benchmark = runpy.run_path(str(ROOT / "benchmarks/pgraphrag.py"))


@pytest.fixture
def pgraphrag_directory(tmp_path):
    """Each user's title is the first two words of their text. One test target has no text."""
    for seed, name in enumerate(f"{domain}_{split}" for domain in benchmark["DOMAINS"] for split in ("dev", "test")):
        reviews = [
            {"title": " ".join(text.split()[:2]), "text": text, "rating": review["rating"], "pid": review["product_id"]}
            for review in generate_reviews(16, seed)
            for text in [" ".join((review["text"].split() * 2)[:8])]
        ]
        reviews[0]["text"] *= name != "gap_test"
        users = [{"id": index, "profile": reviews[index : index + 2]} for index in range(0, len(reviews), 2)]
        (tmp_path / f"{name}.json").write_text(json.dumps(users))
    return tmp_path


def test_the_command_prints_every_system_and_keeps_its_results(pgraphrag_directory, bart, monkeypatch, capfd):
    output_directory = pgraphrag_directory / "output"

    def run_benchmark(*flags):
        argv = [pgraphrag_directory, output_directory, "--model_name_or_path", bart, "--max_summary_length", 4, *flags]
        monkeypatch.setattr("sys.argv", ["pgraphrag.py", *map(str, argv)])
        benchmark["main"]()
        return capfd.readouterr().out

    tables = run_benchmark()
    # 2 of 8 words match, so F is 40, and it is 0 for the one of 8 targets that has no text.
    assert "| first-words | 40.00 | 40.00 | 35.00 |" in tables
    assert all(f"| {name} | " in tables for name in (*benchmark["SYSTEMS"], benchmark["RATING_SYSTEM"]))
    modification_times = {path: path.stat().st_mtime_ns for path in output_directory.rglob("*.jsonl")}
    assert run_benchmark() == tables
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    with pytest.raises(SystemExit, match="Choose another OUTPUT_DIR"):
        run_benchmark("--seed", 1)


def test_the_predicted_rating_is_the_median():
    predictions = pd.DataFrame({"rating_scores": [[0.4, 0.05, 0.1, 0.15, 0.3], None, float("nan")]})
    assert benchmark["compute_median_ratings"](predictions, default_rating=5).tolist() == [3, 5, 5]
