import shlex

from modeling_hhrrs.cli import serve


def test_demo_keeps_its_model_in_a_new_directory_and_prints_commands_that_work(cli, bart, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run-demo").mkdir()
    (tmp_path / "run-demo/README.md").write_text("The user's file.")
    output = cli("demo", "--model_name_or_path", bart, "--num_train_epochs", 1).out
    assert all(output.count(f"  {name} ") == 2 for name in ("dana", "ingrid", "milo", "victor", "no history"))
    assert [path.read_text() for path in (tmp_path / "run-demo").iterdir()] == ["The user's file."]

    def get_printed_arguments(command):
        (words,) = [shlex.split(line) for line in output.splitlines() if f" {command} run-demo-2 " in line]
        return words[words.index(command) :]

    assert len(cli(*get_printed_arguments("summarize"), "--max_length", 4).rows) == 110
    calls = []
    monkeypatch.setattr(serve, "run_server", lambda *options: calls.append(options))
    cli(*get_printed_arguments("app"))
    ((server_options, inference_options, _),) = calls
    assert (server_options.port, server_options.include_page, inference_options.model) == (7860, True, "run-demo-2")
