"""Finding a model's files: in a local folder, in a cache, or at their publisher."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from framebank.errors import FramebankError
from framebank.extractors.base import Checkpoint, File, ModelCard
from framebank.extractors.weights import hub
from framebank.extractors.weights.digests import sha256_of
from framebank.spelling import option
from framebank.system.atomic import renamed_when_whole, sync
from framebank.system.cache import cache_home

log = logging.getLogger("framebank")

# What a folder that transformers or timm saved holds its weights in, perhaps in shards.
_SAVED_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def torch_home() -> Path:
    """Return torch's cache folder, as `torch.hub` finds it. LAVIS downloads there too, so nothing is fetched twice."""
    return Path(os.environ.get("TORCH_HOME", cache_home() / "torch")).expanduser()


def files_of(card: ModelCard) -> list[File]:
    """Return all of a card's files, each with the place where it is published."""
    return [File(file, repo=card.repo) if isinstance(file, str) else file for file in card.files]


def is_cached(card: ModelCard, revision: str | None = None) -> bool:
    """Return whether all of a card's files are on this machine, without contacting anything."""
    return all(_cached(file, revision if file.repo == card.repo else None) for file in files_of(card))


def find_checkpoint(card: ModelCard, local: Path | None, revision: str | None = None) -> Checkpoint:
    """Find a card's files, fetch those that are missing, and compute their digest.

    `local` is the weights file or its folder. Other files are taken from beside it if they are there.
    `revision` is a commit of the card's repository.
    """
    if not card.files:
        return Checkpoint(card, (), {}, "none")
    weights_file, *companion_files = files_of(card)
    weights = _local_weights(card, weights_file, local) if local else [fetched(card, weights_file, revision)]
    if not local and card.repo not in hub.PINS:
        # The files of a repository come from one commit, even if main moves on in between.
        revision = hub.revision_of(weights[0])
    companions = {}
    for file in companion_files:
        beside = weights[0].with_name(file.name)
        if local and (beside.is_file() or file.name in card.files):
            companions[file.name] = _existing(card, beside)
        elif not (local and file.unless_has and _holds(weights, file.unless_has)):
            companions[file.name] = fetched(card, file, revision if file.repo == card.repo else None)
    # The other files set the preprocessing or hold more weights, and so are part of what makes a feature.
    return Checkpoint(card, tuple(weights), companions, digest_of([*weights, *companions.values()]))


def digest_of(paths: list[Path]) -> str:
    """Return one SHA-256 for all of a model's files."""
    digests = [sha256_of(path) for path in paths]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def hub_folder(card: ModelCard) -> Path:
    """Return the folder of a whole hub repository, fetched if need be, for a model that transformers loads."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    patterns = ["*.json", "*.safetensors", "*.model", "*.txt"]
    try:
        return Path(snapshot_download(str(card.repo), allow_patterns=patterns, local_files_only=True))
    except LocalEntryNotFoundError:
        with _fetching(card, f"huggingface.co/{card.repo}"):
            return Path(snapshot_download(str(card.repo), allow_patterns=patterns))


def _local_weights(card: ModelCard, weights_file: File, local: Path) -> list[Path]:
    """Return the weights file, or its shards, that a user's file or folder stands for."""
    if not local.is_dir():
        return [_existing(card, local)]
    for pattern in (weights_file.name, *_SAVED_WEIGHTS):
        matches = sorted(local.glob(pattern))
        if len(matches) > 1 and pattern == weights_file.name:
            raise FramebankError(f"{local}: holds several checkpoints; name the one for {card.name}")
        if matches:
            return matches
    return [_existing(card, local / weights_file.name)]


def _existing(card: ModelCard, path: Path) -> Path:
    if not path.is_file():
        raise FramebankError(f"{path}: no such file, and {card.name} needs it")
    return path


def _holds(weights: list[Path], prefixes: tuple[str, ...]) -> bool:
    """Return whether the weights have a tensor whose name begins with one of the prefixes."""
    from framebank.extractors.weights.state import read_state

    return any(name.startswith(prefixes) for name in read_state(weights))


def _cached(file: File, revision: str | None) -> Path | None:
    """Return the file's path in the hub's or torch's cache, or None if it is not there."""
    if file.repo:
        return hub.cached(file.repo, file.name, revision)
    download = torch_home() / "hub/checkpoints" / file.name
    return download if file.url and os.path.isfile(download) else None


def fetched(card: ModelCard, file: File, revision: str | None) -> Path:
    """Return the file's path in a cache, downloading it first if it is not there."""
    path = _cached(file, revision)
    if path:
        return path
    if not file.repo and not file.url:
        raise FramebankError(
            f"{card.name} has no published weights to fetch; pass {option('model', card.name + '=PATH')}"
        )
    with _fetching(card, file.url or f"huggingface.co/{file.repo}/{file.name}"):
        if file.url:
            return _download(file.url, torch_home() / "hub/checkpoints" / file.name, file.sha256)
        return hub.download(str(file.repo), file.name, revision)


@contextmanager
def _fetching(card: ModelCard, address: str) -> Iterator[None]:
    """Log a download, and turn its failure into an error that says how to do without a network."""
    from huggingface_hub import constants

    # The hub client adds library versions to its requests unless told not to.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    log.info("fetching %s", address)
    try:
        yield
    except Exception as error:  # the clients raise many classes of error: the hub's, HTTP libraries' and the system's
        reason = hub.underlying(error)
        cause = f"{type(reason).__name__}: {(str(reason).strip().splitlines() or [''])[0][:120]}"
        names = ", ".join(file.name for file in files_of(card)) or "its files"
        raise FramebankError(
            f"the weights of {card.name} are not cached, and {address} could not be fetched ({cause}). Run "
            f"`framebank models pull` where there is a network, or put {names} into a folder and pass "
            f"{option('model', card.name + '=FOLDER')}"
        ) from error


def _download(url: str, path: Path, sha256: str) -> Path:
    """Download a URL to a path, at which the file appears only if it is whole and its digest begins with `sha256`."""
    from huggingface_hub.file_download import http_get

    path.parent.mkdir(parents=True, exist_ok=True)
    with renamed_when_whole(path) as temporary:
        with temporary.open("wb") as file:
            # This tries again after a broken connection, from the byte that it had reached. It sends no token.
            http_get(url, file, headers={"accept-encoding": "identity"}, displayed_filename=path.name)
        if sha256 and not (found := sha256_of(temporary)).startswith(sha256):
            raise OSError(f"the SHA-256 of what was served begins with {found[: len(sha256)]}, and not with {sha256}")
        sync(temporary)
    return path
