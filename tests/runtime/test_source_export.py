"""The export of a user's source, on plain classes: it does not depend on what they inherit from."""

import importlib
import importlib.util
import sys
from textwrap import dedent

import pytest

from modeling_hhrrs import HHRRSConfig, UserInputError
from modeling_hhrrs.checkpoint_files import copy_code_files
from modeling_hhrrs.runtime.source_export import export_subclass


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
    copy_code_files(package)
    for name, source in files.items():
        (package / name).write_text(source)
    importlib.invalidate_caches()
    return importlib.import_module("exported.modeling_extension").Model


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("from modeling_hhrrs import HHRRSConfig, HHRRSTrainer", "HHRRSConfig"),
        ("from modeling_hhrrs import HHRRSConfig as Config", "Config"),
        ("from modeling_hhrrs import *", "HHRRSConfig"),
        ("from modeling_hhrrs.configuration_hhrrs import HHRRSConfig", "HHRRSConfig"),
        ("from modeling_hhrrs import configuration_hhrrs", "configuration_hhrrs.HHRRSConfig"),
        ("import modeling_hhrrs as hhrrs", "hhrrs.HHRRSConfig"),
        ("import modeling_hhrrs.configuration_hhrrs", "modeling_hhrrs.configuration_hhrrs.HHRRSConfig"),
        ("def get_class():\n    from modeling_hhrrs import HHRRSConfig\n    return HHRRSConfig", "get_class()"),
    ],
)
def test_project_import_refers_to_the_remote_code(export_files, tmp_path, statement, expression):
    files = export_files({"user_model.py": f"{statement}\nclass Model:\n    value = {expression}\n"})
    assert import_model_class(files, tmp_path).value.__module__ == "exported.configuration_hhrrs"


def test_only_the_statements_that_the_class_depends_on_are_exported(export_files, tmp_path):
    source = """
        import math
        import pytest

        TOKEN = "secret"
        SIZES = [1]
        SIZES.append(2)

        class Model:
            def compute(self):
                TOKEN = math.sqrt(sum(SIZES) + self.offset)
                return double(TOKEN)

        Model.offset = 1

        def double(value):
            return 2 * value

        print(Model().compute(), "secret")

        if __name__ == "__main__":
            SIZES.append("secret")
    """
    files = export_files({"user_model.py": source})
    assert not any("secret" in text or "pytest" in text for text in files.values())
    assert import_model_class(files, tmp_path)().compute() == 4


def test_other_modules_of_the_user_are_exported(export_files, tmp_path):
    source = """
        import user_constants
        from .layers import get_size

        class Model:
            value = get_size() + user_constants.OFFSET
    """
    sources = {
        "user_package/model.py": source,
        "user_package/__init__.py": "",
        "user_package/layers.py": "def get_size():\n    return 2",
        "user_constants.py": "OFFSET = 3",
    }
    files = export_files(sources)
    assert not any("import user_constants" in text for text in files.values())
    assert import_model_class(files, tmp_path).value == 5


def test_class_of_a_script_is_exported_without_its_training_code(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("class Model:\n    pass\nmodel = Model()\n")
    spec = importlib.util.spec_from_file_location("__main__", tmp_path / "train.py")
    script = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "__main__", script)
    spec.loader.exec_module(script)
    exported_source = export_subclass(script.Model, HHRRSConfig)["extension_train.py"]
    assert "class Model" in exported_source
    assert "Model()" not in exported_source


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from modeling_hhrrs import ReviewTable\nclass Model:\n    table = ReviewTable", "ReviewTable"),
        ("def create():\n    class Model: pass\n    return Model\nModel = create()", "top level"),
    ],
)
def test_class_that_cannot_be_exported_is_refused(export_files, source, message):
    with pytest.raises(UserInputError, match=message):
        export_files({"user_model.py": source})
