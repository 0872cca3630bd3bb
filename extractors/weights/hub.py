"""Files of the Hugging Face hub, by commit. Finding a cached one does not import the hub's client, which is slow."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from framebank.extractors.weights.digests import sha256_of

_COMMIT = re.compile("[0-9a-f]{40}")


class Pin(NamedTuple):
    """The commit of a repository that new stores use, whatever its publisher adds later."""

    revision: str
    sha256: dict[str, str]
    """By file name."""


PINS = {
    "timm/vit_base_patch32_clip_224.openai": Pin(
        "a6f597a30f7b82c51704746581f9a4e41421e878",
        {"open_clip_model.safetensors": "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31"},
    ),
    "google/siglip-base-patch16-224": Pin(
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
        {
            "model.safetensors": "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
            "config.json": "cd85b3d28829722820bcb89a2cfbb4160e55fd359249a3044da724166a8d9688",
            "preprocessor_config.json": "d11ccb80f15d358a11bdb070e92e2d889005874b7db15823d5f10d9b2533b14a",
            "spiece.model": "1e5036bed065526c3c212dfbe288752391797c4bb1a284aa18c9a0b23fcaf8ec",
            "tokenizer_config.json": "d6423dae508cc3a129d22ea443841c111832a1a73125b8f25ea8736951698bcb",
        },
    ),
    "google-bert/bert-base-uncased": Pin(
        "86b5e0934494bd15c9632b12f734a8a67f723594",
        {"vocab.txt": "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3"},
    ),
}


def revision_of(path: Path) -> str | None:
    """Return the commit that a file in the hub's cache belongs to, or None for any other file."""
    return path.parent.name if path.parent.parent.name == "snapshots" and _COMMIT.fullmatch(path.parent.name) else None


def cached_revisions(repo: str) -> list[str]:
    """Return the commits of a repository that the cache has any file of."""
    return sorted(folder.name for folder in _cache_folder(repo).glob("snapshots/*"))


def cached(repo: str, name: str, revision: str | None) -> Path | None:
    """Return a file's path in the cache, or None. Without a revision it is the pinned file, or else that of main."""
    folder, pin = _cache_folder(repo), _pin(repo, name, revision)
    if pin:
        # Another commit may hold the same file.
        paths = (folder / "snapshots" / commit / name for commit in (pin.revision, *cached_revisions(repo)))
        return next((path for path in paths if path.is_file() and sha256_of(path) == pin.sha256[name]), None)
    with suppress(OSError):
        path = folder / "snapshots" / (revision or (folder / "refs/main").read_text().strip()) / name
        if revision_of(path) and path.is_file():
            return path
    return None


def download(repo: str, name: str, revision: str | None) -> Path:
    """Fetch the file that `cached` looks for. From a mirror that has only main, a pinned file must match its hash."""
    from huggingface_hub import hf_hub_download

    pin = _pin(repo, name, revision)
    revision = pin.revision if pin else revision
    try:
        path = Path(hf_hub_download(repo, name, revision=revision))
    except Exception:  # mirrors refuse a commit in many ways
        if not revision:
            raise
        path = Path(hf_hub_download(repo, name))
    if pin and sha256_of(path) != pin.sha256[name]:
        raise OSError(f"what was served is not the file of commit {pin.revision}")
    return path


def underlying(error: BaseException) -> BaseException:
    """Return why a download failed. Of an outage or a refusal, the client says only that its cache lacks the file."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return (isinstance(error, LocalEntryNotFoundError) and error.__cause__) or error


def lacks_file(error: BaseException | None) -> bool:
    """Return whether a download failed only because the repository has no file of that name."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

    # A mirror's 404 lacks the hub's error code, so the client takes it for an outage, and looks in its cache.
    if isinstance(error, LocalEntryNotFoundError) and isinstance(error.__cause__, HfHubHTTPError):
        return error.__cause__.response.status_code == 404
    return isinstance(error, RemoteEntryNotFoundError)


def _pin(repo: str, name: str, revision: str | None) -> Pin | None:
    """Return the pin that holds for a file, unless another revision is asked for."""
    pin = PINS.get(repo)
    return pin if pin and name in pin.sha256 and revision in (None, pin.revision) else None


def _cache_folder(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
