import re
import shlex
import shutil

import pytest
from support.factories import ROOT

from modeling_hhrrs.training.settings import CONFIG_SETTINGS, PROCESSOR_SETTINGS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_examples_run(page, trained, data, hub, tmp_path, monkeypatch, capfd):
    shutil.copytree(trained, tmp_path / "run")
    shutil.copy(data, tmp_path / "reviews.jsonl")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_code_blocks(page, "python")), {})
    assert capfd.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_accept_the_documented_flags(page, cli):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in re.findall(r"^#+ (.*)", path.read_text(), re.M)
        ]
    for line in re.findall(r"^hhrrs .*", "".join(find_code_blocks(page, "bash")), re.M):
        _, command, *words = shlex.split(line, comments=True)
        help_text = cli(command, "--help").out + (cli("train", "--help").out if command == "study" else "")
        assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--\w+", help_text))


def test_every_setting_is_documented():
    text = (ROOT / "docs/model.md").read_text()
    assert [name for name in CONFIG_SETTINGS | PROCESSOR_SETTINGS if f"`{name}`" not in text] == []
