import pytest
import torch
from support.factories import run_python

from modeling_hhrrs import UserInputError
from modeling_hhrrs.cli import COMMANDS, main


@pytest.fixture
def run_failing_command(monkeypatch):
    def run_command(function):
        monkeypatch.setattr("modeling_hhrrs.cli.summarize.run", lambda argv: function())
        return main(["summarize"])

    return run_command


def raise_error(error):
    raise error


def test_help_imports_no_large_library():
    script = "import sys, modeling_hhrrs.cli; print({'torch', 'transformers', 'pyarrow'} & sys.modules.keys())"
    assert run_python("-c", script) == "set()\n"
    assert "summarize" in run_python("-m", "modeling_hhrrs", "--help")


def test_prepare_does_not_import_torch():
    assert run_python("-c", "import sys, modeling_hhrrs.cli.prepare; print('torch' in sys.modules)") == "False\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(cli, command):
    assert f"hhrrs {command}" in cli(command, "--help").out


def test_a_user_error_gives_one_line(run_failing_command, capsys):
    assert run_failing_command(lambda: raise_error(UserInputError("batch_size is 0."))) == 1
    assert capsys.readouterr().err == "hhrrs summarize: batch_size is 0.\n"


def test_hhrrs_debug_gives_the_traceback_of_a_user_error(run_failing_command, monkeypatch):
    monkeypatch.setenv("HHRRS_DEBUG", "1")
    with pytest.raises(UserInputError):
        run_failing_command(lambda: raise_error(UserInputError()))


@pytest.mark.parametrize(
    ("bug", "error_type"),
    [
        (lambda: torch.ones(2, 3) @ torch.ones(2, 3), RuntimeError),
        (lambda: torch.nn.functional.cross_entropy(torch.ones(2, 3), torch.tensor([0])), ValueError),
    ],
)
def test_a_tensor_shape_bug_gives_a_traceback(run_failing_command, bug, error_type):
    with pytest.raises(error_type):
        run_failing_command(bug)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),  # larger than the address space
        lambda: raise_error(torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB.")),
        lambda: raise_error(MemoryError()),
    ],
)
def test_out_of_memory_gives_one_line_that_names_the_batch_size(run_failing_command, capsys, allocate):
    assert run_failing_command(allocate) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "Out of memory" in message and "--batch_size" in message
