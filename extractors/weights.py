"""Finding a model's files, on the hub or in a local folder."""

import hashlib
import logging
import re
from pathlib import Path

from framebank.extractors.base import Checkpoint, ModelCard
from framebank.extractors.errors import FramebankError

log = logging.getLogger("framebank")


def cached_files(card: ModelCard) -> list[Path] | None:
    """The card's files in the hub's cache, or None if any is missing. Contacts nothing."""
    from huggingface_hub import try_to_load_from_cache

    found = [try_to_load_from_cache(card.repo or "", name) for name in card.files]
    paths = [Path(path) for path in found if isinstance(path, str)]
    return paths if len(paths) == len(found) else None


def find_checkpoint(card: ModelCard, local: Path | None) -> Checkpoint:
    """The card's weights: from `local` (a folder, or the weights file), else the cache, else the hub."""
    if local is not None:
        path = local / card.files[0] if local.is_dir() and card.files else local
        for needed in (path, *(path.parent / name for name in card.files[1:])):
            if not needed.is_file():
                raise FramebankError(f"{needed}: no such file, and {card.name} needs it")
    elif card.files:
        path = (cached_files(card) or _download(card))[0]
    else:
        return Checkpoint(card, None, "none")
    digests = [_sha256(file) for file in (path, *(path.parent / name for name in card.files[1:]))]
    # The other files set the preprocessing, and so are part of what makes a feature.
    digest = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    return Checkpoint(card, path, digest)


def _download(card: ModelCard) -> list[Path]:
    from huggingface_hub import constants, hf_hub_download

    # The hub client adds library versions to its requests unless told not to.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    log.info("fetching %s from huggingface.co/%s", card.name, card.repo)
    try:
        return [Path(hf_hub_download(card.repo or "", name)) for name in card.files]
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        raise FramebankError(
            f"the weights of {card.name} are not cached and could not be fetched from "
            f"huggingface.co/{card.repo} ({type(error).__name__}). Copy {', '.join(card.files)} "
            f"into a folder and pass --model {card.name}=FOLDER"
        ) from error


def _sha256(path: Path) -> str:
    blob = path.resolve()
    # The hub's cache names large files by their SHA-256.
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name
    with blob.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
