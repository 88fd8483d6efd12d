"""The export of a user's source, on plain classes: it does not depend on what they inherit from."""

import importlib
import importlib.util
import sys
from textwrap import dedent

import pytest

from modeling_hhrrs import HHRRSConfig, UserInputError
from modeling_hhrrs.checkpoint_files import copy_code_files, list_checkpoint_files
from modeling_hhrrs.runtime.extension_export import export_subclass

SAVE_ON_IMPORT_SOURCE = """
import sys
class Model: pass
sys.modules["modeling_hhrrs.runtime.extension_export"].export_subclass(Model, Model)
"""


@pytest.fixture
def export_files(tmp_path, monkeypatch):
    """Writes modules under `tmp_path`, and exports the class `Model` of the first."""
    monkeypatch.syspath_prepend(tmp_path)

    def export(sources):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(dedent(source))
        importlib.invalidate_caches()
        module = importlib.import_module(next(iter(sources)).removesuffix(".py").replace("/", "."))
        return export_subclass(module.Model, HHRRSConfig)

    yield export
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__spec__") if module else ""):
            del sys.modules[name]


def import_model_class(files, directory):
    """Imports exported files as a package, as transformers does."""
    package = directory / "exported"
    package.mkdir()
    for name, source in files.items():
        (package / name).write_text(source)
    copy_code_files(package)
    assert list_checkpoint_files(package) >= files.keys(), "transformers and a push would miss a file"
    importlib.invalidate_caches()
    return importlib.import_module("exported.modeling_extension").Model


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("from modeling_hhrrs import HHRRSConfig, LossTerm", "HHRRSConfig"),
        ("from modeling_hhrrs import HHRRSConfig as Config", "Config"),
        ("from modeling_hhrrs.configuration_hhrrs import *", "HHRRSConfig"),
        ("from modeling_hhrrs.configuration_hhrrs import HHRRSConfig", "HHRRSConfig"),
        ("from modeling_hhrrs import configuration_hhrrs", "configuration_hhrrs.HHRRSConfig"),
        ("import modeling_hhrrs.configuration_hhrrs as module", "module.HHRRSConfig"),
        ("def get_class():\n    from modeling_hhrrs import HHRRSConfig\n    return HHRRSConfig", "get_class()"),
    ],
)
def test_project_import_refers_to_the_remote_code(export_files, tmp_path, statement, expression):
    files = export_files({"user_model.py": f"{statement}\nclass Model:\n    value = {expression}\n"})
    assert import_model_class(files, tmp_path).value.__module__ == "exported.configuration_hhrrs"


def test_other_modules_of_the_user_are_exported(export_files, tmp_path):
    source = """
        import math, user_constants
        from . import offsets
        from .layers import get_size

        class Model:
            value = get_size() + user_constants.OFFSET + math.floor(offsets.OFFSET)
    """
    sources = {
        "user_package/model.py": source,
        "user_package/__init__.py": "",
        "user_package/layers.py": "def get_size():\n    return 2",
        "user_package/offsets.py": "OFFSET = 1.5",
        "user_constants.py": "OFFSET = 3",
    }
    files = export_files(sources)
    assert not any("import user_constants" in text for text in files.values())
    assert import_model_class(files, tmp_path).value == 6


def test_class_of_the_main_module_is_refused(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("class Model:\n    pass\n")
    spec = importlib.util.spec_from_file_location("__main__", tmp_path / "train.py")
    script = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "__main__", script)
    spec.loader.exec_module(script)
    with pytest.raises(UserInputError, match=r"train\.py is a script"):
        export_subclass(script.Model, HHRRSConfig)


SCRIPTS = {
    "package-trainer": "from modeling_hhrrs import HHRRSTrainer",
    "stock-trainer": "from transformers import Seq2SeqTrainer",
    "main-block": "if __name__ == '__main__':\n    print('secret')",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_module_that_imports_a_training_script_is_refused(export_files, script):
    sources = {
        "user_model.py": "from user_script import SIZE\nclass Model: pass",
        "user_script.py": f"SIZE = 1\n{SCRIPTS[script]}",
    }
    with pytest.raises(UserInputError, match=r"user_script\.py is a script"):
        export_files(sources)


def test_export_imports_no_module_of_the_user(export_files):
    sources = {
        "user_model.py": "class Model:\n    def train(self):\n        import user_script",
        "user_script.py": "raise SystemExit",
    }
    with pytest.raises(UserInputError, match="user_script must be imported at the top level"):
        export_files(sources)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from modeling_hhrrs import ReviewTable\nclass Model:\n    table = ReviewTable", "ReviewTable"),
        ("from modeling_hhrrs.data.splits import Split\nclass Model: pass", "modeling_hhrrs.data.splits"),
        ("import modeling_hhrrs\nclass Model: pass", "must be `from modeling_hhrrs import"),
        ("class Model: pass\nmodel = Model()", "is a script"),
        (SAVE_ON_IMPORT_SOURCE, "is a script"),
        ("def create():\n    class Model: pass\n    return Model\nModel = create()", "top level"),
    ],
)
def test_class_that_cannot_be_exported_is_refused(export_files, source, message):
    with pytest.raises(UserInputError, match=message):
        export_files({"user_model.py": source})
