"""Finds the folder of a model's files, and downloads those that it lacks from the Hub."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors

from torchdrop.errors import TorchdropError

_SECONDS_TO_ANSWER = 5
# sentence-transformers numbers its folders. Others hold copies for ONNX, OpenVINO and the like.
_FOLDER = re.compile(r"\.|\d+_\w+")
_SETTINGS_AND_VOCABULARY = re.compile(r".*\.(json|txt|model|spm|bpe|codes|tiktoken|jinja)")
_SAFETENSORS = re.compile(r"(adapter_)?model(\.safetensors)?(-\d+-of-\d+)?\.safetensors")
_PICKLE = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
# What to ask of a mirror that serves files, and does not list them.
_USUAL_FILES = """config.json model.safetensors generation_config.json preprocessor_config.json
    tokenizer.json tokenizer_config.json special_tokens_map.json vocab.txt vocab.json merges.txt
    modules.json sentence_bert_config.json config_sentence_transformers.json 1_Pooling/config.json
    """.split()  # noqa: SIM905


def is_folder(name: str) -> bool:
    """Whether a model's name is a path, as opposed to a name on the Hub."""
    path = Path(name)
    return path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1


def is_downloaded(name: str, trust: bool = False) -> bool:
    """Whether a model can be loaded without the network. This asks the network nothing."""
    if is_folder(name) or name.startswith("scratch/"):
        return True
    try:
        return not never_fetched(name, _needed_files(name, trust))
    except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        return False


def never_fetched(name: str, files: Iterable[str]) -> list[str]:
    """Return the files that a model may have on the Hub, and that are not in the cache."""
    if is_folder(name):
        return []
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = {file.path for file in hub.get_cached_repo_tree(name)}
        files = [file for file in files if file in listed or not listed]
    return [file for file in files if hub.try_to_load_from_cache(name, file) is None]


def local_folder(name: str, trust: bool) -> str:
    """Return the folder of a model's files. A process asks the Hub about a name once at most.

    Where the Hub does not answer, the folder may hold only what another program has downloaded.

    Raises:
        TorchdropError: If the model is not in the cache, and cannot be downloaded.
    """
    if is_folder(name):
        return name
    problem = _complete_cache(name, trust)
    with suppress(errors.HFValidationError):
        for file in ("config.json", "modules.json"):
            if isinstance(path := hub.try_to_load_from_cache(name, file), str):
                return str(Path(path).parent)
    raise TorchdropError(
        f"The model {name!r} cannot be loaded: {problem or 'it has no config.json.'}"
    )


@cache
def _complete_cache(name: str, trust: bool) -> str | None:
    """Download the files that the cache lacks. Return what went wrong, if anything did."""
    if is_downloaded(name, trust):
        return None
    try:
        # Downloads retry for minutes. This request is made once, and has a time limit.
        commit = hub.model_info(name, timeout=_SECONDS_TO_ANSWER).sha
        hub.snapshot_download(name, allow_patterns="config.json")  # stores the list of files
        for file in never_fetched(name, _needed_files(name, trust)):
            with suppress(errors.RemoteEntryNotFoundError):
                hub.hf_hub_download(name, file, revision=commit)
    except errors.GatedRepoError:
        return "its author restricts it. Ask for access on its Hub page, then run `hf auth login`."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        return (
            "there is no such folder, and no such public model on the Hugging Face Hub. --model "
            "takes one of those, or a built-in model such as scratch/vit."
        )
    except Exception as error:  # the HTTP client raises types of its own
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        return (
            "it is not in the cache, and the Hugging Face Hub did not send it. Try again later, "
            f"or give --model a folder. The cause: {cause}"
        )
    return None


def _needed_files(name: str, trust: bool) -> list[str]:
    """Choose from the cached list of a model's files. Code and pickles need ``trust``."""
    paths = [PurePosixPath(file.path) for file in hub.get_cached_repo_tree(name)]
    safe = {path.parent for path in paths if _SAFETENSORS.fullmatch(path.name)}

    def is_needed(path: PurePosixPath) -> bool:
        if path.suffix == ".py" or (_PICKLE.fullmatch(path.name) and path.parent not in safe):
            return trust
        return any(kind.fullmatch(path.name) for kind in (_SETTINGS_AND_VOCABULARY, _SAFETENSORS))

    needed = [str(p) for p in paths if _FOLDER.fullmatch(str(p.parent)) and is_needed(p)]
    return needed if paths else _USUAL_FILES
