import json

from modeling_hhrrs.evaluation.significance import Scores
from modeling_hhrrs.study.directory import StudyDirectory


def test_result_of_release_0_2_0_with_true_ratings_opens(create_run, output_directory):
    directory, run = StudyDirectory(output_directory, "fingerprint", "test", true_ratings=[5, 2]), create_run()
    directory.write_result(run, {}, Scores("reviews", [5, 2], {}))
    path = directory.get_result_path(run)
    result = json.loads(path.read_text())
    result["scores"]["samples"] = {"rouge1": [50.0, 0.0], "macro_f1": [[4, 5], [1, 2]]}
    path.write_text(json.dumps(result))
    assert directory.read_scores(run).samples == {"rouge1": [50.0, 0.0], "macro_f1": [4, 1]}
