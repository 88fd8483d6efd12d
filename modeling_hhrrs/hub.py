"""The files of a checkpoint, in a directory and in a Hub repository.

Nothing here knows the model. In order: which files make a checkpoint, and how a new set replaces an old one; the
generated files that an owner may edit (the Inference Endpoint handler and the model card); and the upload.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import yaml
from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
    ModelCardData,
    constants,
    get_session,
)

from .reviews import UserInputError

logger = logging.getLogger(__name__)

# poll(2) takes a 32-bit count of milliseconds, so the HTTP client raises OverflowError for a longer timeout.
_MAX_TIMEOUT_SECONDS = 2_000_000


def clamp_hub_timeouts() -> None:
    """Limits the timeouts that huggingface_hub has read from the environment to `_MAX_TIMEOUT_SECONDS` (23 days)."""
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        if getattr(constants, name, 0) > _MAX_TIMEOUT_SECONDS:
            setattr(constants, name, _MAX_TIMEOUT_SECONDS)


clamp_hub_timeouts()

# Checkpoint files

ADAPTER_CONFIG_NAME = "adapter_config.json"
CUSTOMER_IDS_NAME = "_customer_ids.npy"
STAGING_PREFIX = ".saving"
# The generated module that imports a user's subclass and its config class.
EXTENSION_MODULE = "modeling_extension"

BASE_MODEL_FILE = re.compile(
    r"config\.json|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?",
)
ADAPTER_FILE = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)")
PROCESSOR_FILE = re.compile(
    r"(processor|tokenizer)_config\.json|(tokenizer|vocab|special_tokens_map|added_tokens)\.json|merges\.txt"
)
_PRIVATE_FILE_GLOB = "_*.npy"
# The stock Trainer skips `_*` when it uploads `output_dir`, but not when `hub_strategy` uploads a `checkpoint-N`.
# There the private files go into the subdirectory that huggingface_hub excludes from every directory upload.
_EXCLUDED_SUBDIRECTORY = ".cache/huggingface"


def list_code_files(available_names: Collection[str], get_path: Callable[[str], Path]) -> set[str]:
    """The names of a checkpoint's remote code: the entry modules and all that they import.

    Args:
        available_names: The names of the files in the directory or repository.
        get_path: Returns the local path of a file, given its name.
    """
    from transformers.dynamic_module_utils import get_relative_imports  # undocumented, so prediction must not need it

    names: set[str] = set()
    pending = ["modeling_hhrrs.py", "processing_hhrrs.py", f"{EXTENSION_MODULE}.py"]
    while pending:
        name = pending.pop()
        if name in available_names and name not in names:
            names.add(name)
            pending += [f"{module}.py" for module in get_relative_imports(get_path(name))]
    return names


def list_checkpoint_files(directory: Path) -> set[str]:
    """The names of the weights, configs, tokenizer, code, Endpoint files and customer ids in `directory`."""
    names = os.listdir(directory)
    weights_pattern = ADAPTER_FILE if ADAPTER_CONFIG_NAME in names else BASE_MODEL_FILE
    return list_code_files(names, directory.joinpath) | {
        name
        for name in names
        if weights_pattern.fullmatch(name)
        or PROCESSOR_FILE.fullmatch(name)
        or name in ("generation_config.json", CUSTOMER_IDS_NAME, *ENDPOINT_FILES)
    }


def copy_code_files(directory: Path) -> None:
    """Copies the remote code that is running into `directory`."""
    code_directory = Path(__file__).parent
    for name in list_code_files(os.listdir(code_directory), code_directory.joinpath):
        shutil.copyfile(code_directory / name, directory / name)


def build_extension_auto_map(model_class: type, config_class: type) -> dict[str, str]:
    """The entries of `auto_map` that differ for a user's subclass."""
    return {
        "AutoConfig": f"{EXTENSION_MODULE}.{config_class.__name__}",
        "AutoModel": f"{EXTENSION_MODULE}.{model_class.__name__}",
        "AutoModelForSeq2SeqLM": f"{EXTENSION_MODULE}.{model_class.__name__}",
    }


def has_weights(directory: Path) -> bool:
    return any(directory.glob("*.safetensors")) or any(directory.glob("pytorch_model*.bin"))


def compute_weights_digest(directory: Path) -> str:
    """A short digest of the safetensors files in `directory`."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def read_private_files(directory: Path) -> dict[str, bytes]:
    """The content of each `_*.npy` file of the checkpoint in `directory`, by name."""
    locations = directory / _EXCLUDED_SUBDIRECTORY, directory
    return {path.name: path.read_bytes() for location in locations for path in location.glob(_PRIVATE_FILE_GLOB)}


def write_private_files(directory: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if not Path(name).match(_PRIVATE_FILE_GLOB):
            raise UserInputError(f"The names in private_files must match {_PRIVATE_FILE_GLOB}, got {name!r}.")
        (directory / name).write_bytes(content)


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """A temporary directory inside `directory`, so that files move out of it atomically."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{STAGING_PREFIX}-", dir=directory) as parent:
        # An upload of `directory` may be running in another thread.
        staging = Path(parent, _EXCLUDED_SUBDIRECTORY)
        staging.mkdir(parents=True)
        yield staging


def replace_checkpoint(staging: Path, directory: Path, *, exclude_private_files: bool = False) -> None:
    """Moves the files of `staging` into `directory`, the weights last, and deletes those that they supersede.

    An edited Endpoint file in `directory` is kept.

    Args:
        staging: The new checkpoint, from `create_staging_directory(directory)`.
        directory: The destination.
        exclude_private_files: Moves the private files into the subdirectory that no directory upload includes.
    """
    excluded = directory / _EXCLUDED_SUBDIRECTORY
    superseded = {directory / name for name in _list_superseded_files(staging, directory)}
    superseded |= {*directory.glob(_PRIVATE_FILE_GLOB), *excluded.glob(_PRIVATE_FILE_GLOB)}
    for source in sorted(staging.iterdir(), key=lambda path: path.suffix == ".safetensors"):
        target = directory / source.name
        if source.name in ENDPOINT_FILES and is_endpoint_file_edited(target):
            continue
        if exclude_private_files and source.match(_PRIVATE_FILE_GLOB):
            excluded.mkdir(parents=True, exist_ok=True)
            target = excluded / source.name
        if source.is_dir() and target.is_dir():  # a named PEFT adapter
            shutil.rmtree(target)
        os.replace(source, target)
        superseded.discard(target)
    for path in superseded:
        path.unlink()


def _list_superseded_files(staging: Path, directory: Path) -> set[str]:
    """The files in `directory` of each kind that `staging` has. An adapter supersedes no base model."""
    new_names, old_names = os.listdir(staging), os.listdir(directory)
    patterns = []
    if any(name in new_names for name in ("model.safetensors", "model.safetensors.index.json")):
        patterns += [BASE_MODEL_FILE, ADAPTER_FILE]
    if ADAPTER_CONFIG_NAME in new_names:
        patterns.append(ADAPTER_FILE)
    if "processor_config.json" in new_names:
        patterns.append(PROCESSOR_FILE)
    names = {name for name in old_names if any(pattern.fullmatch(name) for pattern in patterns)}
    if "modeling_hhrrs.py" in new_names:
        names |= list_code_files(old_names, directory.joinpath)
    return names


# Inference Endpoint files

_HANDLER = '''"""The entry point of a Hugging Face Inference Endpoint."""

from transformers import pipeline

# Other arguments of `generate`, such as `custom_generate`, would let a client run code on the server.
ALLOWED_PARAMETERS = {
    "balance_ratings",
    "consensus",
    "do_sample",
    "early_stopping",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "num_beams",
    "num_return_sequences",
    "repetition_penalty",
    "temperature",
    "top_k",
    "top_p",
    "use_rating",
}


class EndpointHandler:
    def __init__(self, path=""):
        self.pipeline = pipeline(model=str(path or "."), trust_remote_code=True)

    def __call__(self, data):
        """Takes {"inputs": a review or a list of reviews, "parameters": {...}}, and returns a list of predictions."""
        inputs, parameters = data.get("inputs"), data.get("parameters") or {}
        if not isinstance(inputs, (str, dict, list)):
            raise ValueError(f"inputs must be a review or a list of reviews, got {inputs!r}.")
        if not isinstance(parameters, dict):
            raise ValueError(f"parameters must be an object, got {parameters!r}.")
        if unknown := sorted(parameters.keys() - ALLOWED_PARAMETERS):
            raise ValueError(f"parameters may hold only {sorted(ALLOWED_PARAMETERS)}, got {unknown}.")
        return self.pipeline(inputs, **parameters)
'''
# An Endpoint installs requirements.txt over its image, whose transformers can be too old. Its torch must stay, since
# its torchvision, which transformers imports, works with no other release.
ENDPOINT_FILES = {"handler.py": _HANDLER, "requirements.txt": "transformers>=5.17\n"}
_ENDPOINT_FILE_STAMP = "# Generated by HHRRS; once edited, never replaced. text:{digest}\n"


def write_endpoint_files(directory: Path) -> None:
    """Writes each of `ENDPOINT_FILES`, with a first line that records the digest of the remaining lines."""
    for name, text in ENDPOINT_FILES.items():
        stamp = _ENDPOINT_FILE_STAMP.format(digest=_compute_text_digest(text))
        (directory / name).write_text(stamp + text, encoding="utf-8")


def is_endpoint_file_edited(path: Path) -> bool:
    """Whether `path` exists, and is not as some release of `write_endpoint_files` wrote it."""
    if not path.is_file():
        return False
    first_line, _, text = path.read_text(encoding="utf-8", errors="replace").partition("\n")
    return f"{first_line}\n" != _ENDPOINT_FILE_STAMP.format(digest=_compute_text_digest(text))


def copy_edited_endpoint_files(source_directory: Path, target_directory: Path) -> None:
    for name in ENDPOINT_FILES:
        if is_endpoint_file_edited(source_directory / name):
            shutil.copyfile(source_directory / name, target_directory / name)


def _compute_text_digest(text: str) -> str:
    return hashlib.sha256(text.replace("\r\n", "\n").encode()).hexdigest()[:16]


# Model card

CARD_NAME = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[\r\n].*?[\r\n]---", re.S)
_CARD_STAMP = re.compile(r"\n<!-- Generated by HHRRS; once edited, never replaced\. text:(\w+) weights:(\w*) -->\s*\Z")
# The lines of the cards that transformers and PEFT generate, beyond those of huggingface_hub's template.
_GENERATED_LINE = re.compile(
    r"This is the model card of a 🤗 transformers model .* automatically generated\.|### Framework versions|- PEFT \S+"
)
_TRAINER_LINE = re.compile(
    r"# \S+|## (Model description|Intended uses & limitations|Training and evaluation data|Training procedure)"
    r"|### (Training hyperparameters|Training results|Framework versions)|More information needed"
    r"|This model (is a fine-tuned version of \S+|was trained from scratch) on (an unknown|the \S+) dataset\."
    r"|It achieves the following results on the evaluation set:"
    r"|The following hyperparameters were used during training:"
    r"|- [\w ]+: [-\d.e]+|- [a-z_]+: .*|- (Transformers|Pytorch|Datasets|Tokenizers|PEFT) \S+|\|.*\|"
)
# Metadata that describes one set of weights, and so is not carried over to the next card.
_MODEL_METADATA = {"model-index", "base_model", "library_name", "tags"}

# The last sections of every card.
CARD_FOOTER = """## Use

Only torch and transformers are needed.

```python
from transformers import pipeline

MODEL = "{model}"
summarize = pipeline(model=MODEL, trust_remote_code=True)
earlier = {{"text": "The strap broke on its first outing.", "summary": "Verdict: flimsy", "rating": 2}}
review = {{"text": "These strings stay in tune for weeks and sound bright.", "customer_history": [earlier]}}
print(summarize([review]))
```

The task is `review-summarization`, which the checkpoint defines itself, so pass no other task name to `pipeline`.
For an Inference Endpoint, `handler.py` takes `{{"inputs": [review, ...], "parameters": {{...}}}}`.

## What it retains about customers

No file holds review text or a raw id, but weights can memorise text from the training data. The weights have a short
vector for each product, and for each customer, seen at least twice in training, and a 64-bit digest of each such
product's id. Which customer a vector belongs to is stored separately, in `_customer_ids.npy`, which no push sends to a
public repository. Without that file every customer is the unknown one, and histories still personalise the summaries.

Any summary statistics hold word pairs and names that at least three identified customers wrote in different reviews,
and counts of ordinary words.

## Limits

A summary can misstate its review, or repeat words from the histories that it is given.

## Citation

This is an independent implementation, reconstructed from the paper's prose.

```bibtex
@misc{{hhrrs2023,
  title = {{Towards Personalized Review Summarization by Modeling Historical Reviews
           from Customer and Product Separately}},
  year = {{2023}},
  eprint = {{2301.11682}},
  archivePrefix = {{arXiv}}
}}
```
"""
# With `CARD_FOOTER`, the card of weights whose training results are unknown.
_MINIMAL_CARD_HEADER = """---
library_name: transformers
tags: [hhrrs, custom_code]
---

# HHRRS

Writes a review's summary in its customer's style, and predicts its rating.

"""


def read_card(path: Path) -> str | None:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None


def add_card_stamp(text: str, weights_digest: str) -> str:
    """The card with a last line that records the digests of its text and of the weights that it describes."""
    digests = f"text:{_compute_text_digest(text)} weights:{weights_digest}"
    return f"{text}\n<!-- Generated by HHRRS; once edited, never replaced. {digests} -->\n"


def is_card_edited(card: str | None) -> bool:
    """Whether the owner wrote any of the card's text. Metadata alone, or a library's boilerplate, is not an edit."""
    # The name is undocumented, so prediction must not need it.
    from transformers.modelcard import AUTOGENERATED_TRAINER_COMMENT

    if card is None:
        return False
    if match := _CARD_STAMP.search(card):
        return match[1] != _compute_text_digest(card[: match.start()])
    text = card
    if _FRONT_MATTER.match(card):
        try:
            text = ModelCard(card, ignore_metadata_errors=True).text
        except (ValueError, yaml.YAMLError):  # no library writes invalid metadata
            return True
    if AUTOGENERATED_TRAINER_COMMENT in text:
        lines = _split_lines(text.replace(AUTOGENERATED_TRAINER_COMMENT, ""))
        return not all(map(_TRAINER_LINE.fullmatch, lines))
    lines = _split_lines(text)
    if lines:
        lines -= _split_lines(ModelCard.from_template(ModelCardData()).text)
    return not all(map(_GENERATED_LINE.fullmatch, lines))


def _split_lines(text: str) -> set[str]:
    return {line.strip() for line in text.splitlines()} - {""}


def build_card(
    card: str | None, name: str, weights_digest: str, *, tags: Iterable[str] = (), previous_card: str | None = None
) -> str:
    """Builds the card of a model. Metadata such as the licence is carried over from `card` and `previous_card`.

    Args:
        card: The model's own card. If edited, it is returned unchanged. If generated for other weights, its text and
            metrics are dropped.
        name: The model's name in the usage example.
        weights_digest: The result of `compute_weights_digest`.
        tags: Tags to add.
        previous_card: The card that the result will replace.
    """
    if card is not None and is_card_edited(card):
        return card
    name = re.sub(r"[^\w./ -]", "_", name)  # it becomes a Python string literal
    stamp = _CARD_STAMP.search(card or "")
    if card and stamp and stamp[2] == weights_digest:
        text = card[: stamp.start()]
    else:
        text = _MINIMAL_CARD_HEADER + CARD_FOOTER.format(model=name)
    result = ModelCard(re.sub(r'^MODEL = ".*"$', lambda _: f'MODEL = "{name}"', text, flags=re.MULTILINE))
    tags = [*result.data["tags"], *tags]
    for source in card, previous_card:
        if source and _FRONT_MATTER.match(source) and not is_card_edited(source):
            metadata = ModelCard(source, ignore_metadata_errors=True).data.to_dict()
            tags += [tag for tag in metadata.get("tags", ()) if not tag.startswith("base_model:")]
            if "language" in result.data.to_dict() or _CARD_STAMP.search(source):  # it describes those weights
                metadata.pop("language", None)
            for key in sorted(metadata.keys() - _MODEL_METADATA):
                result.data[key] = metadata[key]
    result.data["tags"] = list(dict.fromkeys(tags))
    # The Hub turns this tag into the example `pipeline("summarization", ...)`, which cannot load the model.
    if result.data.get("pipeline_tag") == "summarization":
        result.data["pipeline_tag"] = None
    return add_card_stamp(str(result), weights_digest)


# Upload

# How long a request may go without sending or receiving a byte.
REQUEST_TIMEOUT_SECONDS = 60.0


class VisibilityError(OSError):
    """The visibility that the push asked for is not the repository's, or is not safe for the checkpoint."""


def upload_checkpoint(
    directory: Path,
    repo_id: str,
    *,
    private: bool | None = None,
    token: bool | str | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: Sequence[str] | str | None = None,
) -> CommitInfo:
    """Uploads a checkpoint that this code has saved, as one commit that replaces the repository's model.

    Only a private repository receives the customer ids. A card or an Endpoint file that was edited on the Hub is kept.
    The arguments are those of `PreTrainedModel.push_to_hub`, but `private=None` means private.

    Raises:
        VisibilityError: The repository is public and `private` is not False, or it is private and `private` is False.
    """
    api, is_private = HfApi(token=token), private is not False
    if not is_private:
        _check_publishable(directory)
    with _set_request_timeout(), tempfile.TemporaryDirectory() as cache_directory:
        repo_id = api.create_repo(repo_id, private=is_private, exist_ok=True).repo_id
        _check_visibility(api, repo_id, is_private)
        if revision and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)

        def download_file(name: str) -> Path:
            return Path(str(api.hf_hub_download(repo_id, name, revision=revision, cache_dir=cache_directory)))

        names = list_checkpoint_files(directory)
        if not is_private:
            names.discard(CUSTOMER_IDS_NAME)
        remote_names = api.list_repo_files(repo_id, revision=revision)
        superseded = _list_replaceable_files(remote_names, names, download_file) - names
        if ADAPTER_CONFIG_NAME in names and _read_base_model_name(directory) == repo_id:
            superseded = set(filter(ADAPTER_FILE.fullmatch, superseded))
        contents: dict[str, Path | bytes] = {name: directory / name for name in names}

        for name in sorted(names.intersection(ENDPOINT_FILES, remote_names)):
            remote_path = download_file(name)
            if is_endpoint_file_edited(remote_path) and remote_path.read_bytes() != (directory / name).read_bytes():
                del contents[name]
                _log_edited_file(name, repo_id)

        remote_card = read_card(download_file(CARD_NAME)) if CARD_NAME in remote_names else None
        card = build_card(
            read_card(directory / CARD_NAME),
            repo_id,
            compute_weights_digest(directory),
            tags=[tags] if isinstance(tags, str) else tags or (),
            previous_card=remote_card,
        )
        if not is_card_edited(remote_card):
            contents[CARD_NAME] = card.encode()
        elif remote_card != card:
            _log_edited_file(CARD_NAME, repo_id)

        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, contents[name]) for name in sorted(contents)),
            *(CommitOperationDelete(name) for name in sorted(superseded)),
        ]
        return api.create_commit(
            repo_id,
            operations,
            commit_message=commit_message or "Upload HHRRS",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )


@contextmanager
def explain_push_failure(retry_advice: str) -> Iterator[None]:
    """Turns any error of a push into an `OSError` that ends with `retry_advice`, unless a retry cannot succeed."""
    try:
        yield
    except VisibilityError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, which share no base with its own
        reason = " ".join(str(error).split()) or type(error).__name__
        raise OSError(f"The push failed ({reason}). Nothing is lost: {retry_advice}") from error


def _log_edited_file(name: str, repo_id: str) -> None:
    logger.warning("%s of %s has been edited, so this push does not replace it.", name, repo_id)


def _check_publishable(directory: Path) -> None:
    config_path = directory / "config.json"  # an adapter has none
    if config_path.is_file() and json.loads(config_path.read_bytes()).get("has_outdated_statistics"):
        raise VisibilityError(
            "Nothing was uploaded: hhrrs 0.4 or 0.5 fitted this model's summary statistics, which can hold the words "
            "of a single author. To fit them again without changing the weights, run: hhrrs train DATA "
            "--model_name_or_path MODEL --output_dir NEW --max_steps 1 --learning_rate 0"
        )


def _check_visibility(api: HfApi, repo_id: str, is_private: bool) -> None:
    if bool(api.model_info(repo_id).private) == is_private:
        return
    if is_private:
        raise VisibilityError(
            f"{repo_id} is public, so nothing was uploaded. Push to another repository, or publish with "
            "private=False (hhrrs push --public, hhrrs train --hub_private_repo false)."
        )
    raise VisibilityError(
        f"{repo_id} is private, so the public push uploaded nothing. Its earlier commits can hold customer ids: "
        "publish to a new repository."
    )


def _list_replaceable_files(
    remote_names: Collection[str], new_names: Collection[str], download_file: Callable[[str], Path]
) -> set[str]:
    """The repository's files that belong to its model. The owner's other files, such as a licence, are not listed."""
    patterns = [BASE_MODEL_FILE, ADAPTER_FILE]
    if "processor_config.json" in new_names:  # a model without a processor is pushed beside one
        patterns.append(PROCESSOR_FILE)
    names = {name for name in remote_names if any(pattern.fullmatch(name) for pattern in patterns)}
    names |= {CUSTOMER_IDS_NAME, "training_args.bin"}.intersection(remote_names)
    if any(name.endswith(".py") and name not in new_names for name in remote_names):
        names |= list_code_files(remote_names, download_file)
    return names


def _read_base_model_name(adapter_directory: Path) -> str | None:
    name: str | None = json.loads((adapter_directory / ADAPTER_CONFIG_NAME).read_bytes())["base_model_name_or_path"]
    return name


class _Request(Protocol):
    """A request of the HTTP library that this release of huggingface_hub uses."""

    extensions: dict[str, dict[str, float | None]]


@contextmanager
def _set_request_timeout() -> Iterator[None]:
    """Gives a timeout to each request that has none. Most methods of `HfApi` take no such argument."""

    def set_timeout(request: _Request) -> None:
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: value or REQUEST_TIMEOUT_SECONDS for phase, value in timeouts.items()}

    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeout)
    try:
        yield
    finally:
        hooks.remove(set_timeout)
