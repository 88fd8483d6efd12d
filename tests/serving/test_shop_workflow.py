"""Runs the commands of docs/shop.md in order, with a tiny model."""

import csv
import json
import re
import shlex
import subprocess

from support.factories import ROOT, generate_reviews

COLUMNS = {
    "review_id": "Review ID",
    "customer_id": "Buyer",
    "product_id": "sku",
    "time": "date",
    "rating": "stars",
    "text": "body",
}


def write_export(path, reviews):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([COLUMNS.values(), *([review[name] for name in COLUMNS] for review in reviews)])


def list_documented_commands():
    script = "".join(re.findall(r"```bash\n(.*?)```", (ROOT / "docs/shop.md").read_text(), re.S))
    return [shlex.split(line) for line in script.replace("\\\n", "").splitlines()]


def test_documented_commands_lead_from_an_export_to_an_updated_service(cli, start_server, bart, tmp_path, monkeypatch):
    reviews = [review | {"review_id": f"r{index}"} for index, review in enumerate(generate_reviews(700))]
    for index in range(0, 600, 30):
        reviews[index] |= {"customer_id": "bob"}
    write_export(tmp_path / "export.csv", reviews[:600])
    write_export(tmp_path / "new.csv", reviews[600:])
    monkeypatch.chdir(tmp_path)

    responses, client = [], None
    for program, *arguments in list_documented_commands():
        if program == "curl":
            arguments = [argument.replace(":8000", f":{client.port}") for argument in arguments]
            responses.append(json.loads(subprocess.check_output(["curl", "-s", "--noproxy", "*", *arguments])))
        elif arguments[0] == "serve":
            _, client = start_server(*arguments)
        elif arguments[0] == "train":  # a later flag overrides an earlier one
            cli(
                "train",
                "--model_name_or_path",
                bart,
                "--max_steps",
                4,
                "--bf16",
                "false",
                "--language",
                "en",
                *arguments[1:],
            )
        else:
            cli(*arguments)
    deleted_counts = [client.request("DELETE", f"/customers/{name}").body["deleted"] for name in ("ann", "bob")]
    assert client.summarize("good amp").status == 200

    health, prediction, *changes = responses
    assert health == {"status": "ok"} and prediction["summary"] is not None
    assert changes == [{"stored": 1, "review_ids": ["r1042"]}, {"deleted": 20}]
    assert deleted_counts == [1, 0]  # the updated server has the posted review, and not the erased customer
    for row in map(json.loads, (tmp_path / "titles.jsonl").read_text().splitlines()):
        assert row["final_summary"] == (None if row["needs_review"] else row["predicted_summary"])
