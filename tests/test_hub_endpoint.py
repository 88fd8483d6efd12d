"""The handler of an Inference Endpoint. test_remote_code.py runs it in a process without the project."""

import runpy
import shutil

import pytest
from support.checkpoints import REVIEWS, load_model
from support.factories import create_model, create_trainer

from modeling_hhrrs.checkpoint_files import ENDPOINT_FILE_NAMES
from modeling_hhrrs.checkpoint_stamps import add_endpoint_stamp


@pytest.fixture(scope="module")
def handler(trained):
    return runpy.run_path(str(trained / "handler.py"))["EndpointHandler"](str(trained))


@pytest.mark.parametrize(("inputs", "prediction_count"), [("good amp", 1), (REVIEWS[0], 1), (REVIEWS[:3], 3)])
def test_handler_returns_a_prediction_for_each_review(handler, inputs, prediction_count):
    predictions = handler({"inputs": inputs, "parameters": None})
    assert [bool(prediction["summary"]) for prediction in predictions] == [True] * prediction_count


def test_handler_passes_parameters_to_the_pipeline(handler):
    (prediction,) = handler({"inputs": REVIEWS[0], "parameters": {"num_return_sequences": 2, "use_rating": False}})
    assert len(prediction["alternatives"]) == 1


@pytest.mark.parametrize(
    ("request_body", "message"),
    [
        ({"text": "good amp"}, "inputs must be"),
        ({"inputs": "good amp", "parameters": [1]}, "parameters must be"),
        ({"inputs": "good amp", "parameters": {"trust_remote_code": True}}, r"got \['trust_remote_code'\]"),
    ],
)
def test_handler_refuses_an_invalid_request(handler, request_body, message):
    with pytest.raises(ValueError, match=message):
        handler(request_body)


@pytest.mark.parametrize("name", ENDPOINT_FILE_NAMES)
def test_save_keeps_an_edited_endpoint_file(bart, tmp_path, name):
    model = create_model(bart)
    model.save_pretrained(tmp_path)
    edited_text = (tmp_path / name).read_text() + "# edited\n"
    (tmp_path / name).write_text(edited_text)
    model.save_pretrained(tmp_path)
    create_trainer(model, tmp_path).save_model()
    assert (tmp_path / name).read_text() == edited_text


def test_save_and_push_replace_the_unedited_handler_of_another_release(hub, trained, tmp_path):
    model = load_model(trained)
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model")
    old_handler = add_endpoint_stamp("# another release\n")
    (tmp_path / "handler.py").write_text(old_handler)
    hub.repos["me/model"].files["handler.py"] = old_handler.encode()
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/model")
    expected = (trained / "handler.py").read_bytes()
    assert (tmp_path / "handler.py").read_bytes() == expected
    assert hub.repos["me/model"].files["handler.py"] == expected


def test_push_command_uploads_an_edited_handler_and_later_pushes_keep_it(cli, hub, trained, tmp_path, caplog):
    directory = shutil.copytree(trained, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoint-*"))
    (directory / "handler.py").write_text("# edited\n")
    cli("push", directory, "me/model")
    load_model(trained).push_to_hub("me/model")
    assert hub.repos["me/model"].files["handler.py"] == b"# edited\n"
    assert "handler.py of me/model has been edited" in caplog.text


def test_requirements_leave_the_images_torch_alone(trained):
    """Its torchvision works with no other release of torch."""
    assert (trained / "requirements.txt").read_text().splitlines()[1:] == ["transformers>=5.17"]
