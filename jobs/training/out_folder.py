"""The folder that a training writes: which training it belongs to, and the files that are kept for resuming."""

import re
from contextlib import suppress
from pathlib import Path

from framebank.errors import FramebankError
from framebank.heads.folder import CARD, PREVIOUS_WEIGHTS, read_card
from framebank.heads.training.trainer import STATE
from framebank.pipeline.outputs import OutputKind, write_output
from framebank.spelling import option
from framebank.system.atomic import is_temporary

_WORK = Path(STATE).parent
# This file is written first and deleted last, and says which training the unfinished work belongs to.
_DIGEST = _WORK / "digest"
TEACHER = _WORK / "teacher"
"""The folder for the saved state and the curves of TeachCLIP's teacher."""


def _is_head_folder(folder: Path) -> bool:
    """Tell whether a folder holds a head or an unfinished training, which may have ended during its first write."""
    if (folder / CARD).exists():
        return bool(read_card(folder))
    if (folder / _DIGEST).exists():
        return bool(re.fullmatch("[0-9a-f]{64}", (folder / _DIGEST).read_text()))
    return list(folder.iterdir()) == [folder / _WORK] and all(map(is_temporary, (folder / _WORK).iterdir()))


HEAD = OutputKind("a head", _is_head_folder, is_folder=True)


def claim(folder: Path, training_digest: str, overwrite: bool) -> bool:
    """Reserve a checked folder for a training, or return True if it already holds that training's finished head.

    A head that is being overwritten stays usable until the new one is written.
    """
    finished_digest = read_card(folder).training if (folder / CARD).exists() else None
    unfinished_digest = (folder / _DIGEST).read_text() if (folder / _DIGEST).exists() else None
    if finished_digest == training_digest and not overwrite:
        if unfinished_digest in (None, training_digest):  # the training may have been killed while it cleared up
            release(folder)
        return True
    if unfinished_digest != training_digest:
        has_state = (folder / STATE).exists() or (folder / TEACHER / STATE).exists()
        if (finished_digest is not None or has_state) and not overwrite:
            raise FramebankError(
                f"{folder}: holds a head from other data or settings; choose another, or {option('overwrite')}"
            )
        _remove_states(folder)
        write_output(folder / _DIGEST, training_digest.encode())
    return False


def release(folder: Path) -> None:
    """Delete what a finished training kept in order to resume, and nothing that a user has put beside it."""
    _remove_states(folder)
    for name in (PREVIOUS_WEIGHTS, _DIGEST):
        (folder / name).unlink(missing_ok=True)
    for name in (TEACHER / _WORK, _WORK):
        with suppress(OSError):
            (folder / name).rmdir()


def _remove_states(folder: Path) -> None:
    """Delete the saved states of the head and its teacher, and the files that a killed training was writing."""
    for trained in (folder, folder / TEACHER):
        for file in (*filter(is_temporary, [*trained.glob("*"), *(trained / _WORK).glob("*")]), trained / STATE):
            file.unlink(missing_ok=True)
