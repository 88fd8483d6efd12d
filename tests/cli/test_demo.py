import shlex

from modeling_hhrrs.cli import serve


def test_demo_keeps_its_model_in_a_new_directory_and_prints_commands_that_work(cli, bart, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run-demo").mkdir()
    (tmp_path / "run-demo/README.md").write_text("The user's file.")
    output = cli("demo", "--model_name_or_path", bart, "--max_steps", 2).out
    assert all(output.count(f"  {name} ") == 2 for name in ("dana", "ingrid", "milo", "omar", "victor", "no history"))
    assert [path.read_text() for path in (tmp_path / "run-demo").iterdir()] == ["The user's file."]

    def get_printed_arguments(command):
        (words,) = [shlex.split(line) for line in output.splitlines() if f" {command} run-demo-2 " in line]
        return words[words.index(command) :]

    (tmp_path / "export.csv").write_text("Review,Stars,Country\n" + "".join(f"amp {n},5,Peru\n" for n in range(6)))
    cli(*get_printed_arguments("summarize"), "--max_length", 4)
    assert len((tmp_path / "titles.csv").read_text().splitlines()) == 7
    assert cli("evaluate", "run-demo-2", data, "--max_length", 4).json["rows"] > 0
    calls = []
    monkeypatch.setattr(serve, "run_server", lambda *options: calls.append(options))
    cli(*get_printed_arguments("app"))
    ((server_options, inference_options, *_),) = calls
    assert (server_options.port, server_options.include_page, inference_options.model) == (7860, True, "run-demo-2")
