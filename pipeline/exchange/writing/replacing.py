"""Replacing a folder of files so that it holds the old ones or the new ones, wherever the process is killed.

The new files are written in a hidden work folder beside it. Where Linux can exchange two folders, that is the switch.
Elsewhere (NFS, Lustre, macOS) no call replaces a folder, but one call replaces a symbolic link:

1. `old` in the work folder gets a hard link to each old file, and the link `current` points to `old`.
2. Each name, old or new, becomes a link to `current/<name>`. Every old name still reads as it did.
3. `current` is pointed to `new`. That is the switch.
4. Each link is replaced by the file that it leads to, or is removed if it leads to none.

Step 4 never changes what a name reads as. So it also undoes step 2, and finishes after a process that was killed.
"""

import ctypes
import fcntl
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from framebank.errors import FramebankError
from framebank.spelling import option
from framebank.system.atomic import TEMPORARY_SUFFIX, sync, write_atomically

# Linux's constants for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

_LOCK = "lock"
_RECORD = "replaced.json"

Listing = dict[str, list[int]]
"""The size and modification time of each file, by its path in a folder."""


def listing_of(folder: Path) -> Listing:
    """List everything below a folder but its subfolders. Links are not followed."""
    states = {path: path.lstat() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
    return {path.relative_to(folder).as_posix(): [state.st_size, state.st_mtime_ns] for path, state in states.items()}


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Give an unused path to write the next `target` under, after clearing away what killed writers left."""
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-"
    work_folder = target.with_name(f"{prefix}{secrets.token_hex(6)}{TEMPORARY_SUFFIX}")
    try:
        work_folder.mkdir()
        with _locked(work_folder, target):
            for abandoned in set(target.parent.glob(f"{prefix}*{TEMPORARY_SUFFIX}")) - {work_folder}:
                with _locked(abandoned, target):
                    _settle(abandoned, target)
                shutil.rmtree(abandoned, ignore_errors=True)
            try:
                yield work_folder / "new"
            finally:
                _settle(work_folder, target)
    finally:
        # If settling was interrupted, the target may still need this folder. The next writer clears it.
        if not (work_folder / _RECORD).exists():
            shutil.rmtree(work_folder, ignore_errors=True)


def replace_folder(new: Path, target: Path, old_files: Listing) -> None:
    """Put a folder from `staged` in the place of `target`. Of the files there, only `old_files` are deleted."""
    if listing_of(target) != old_files:
        raise FramebankError(f"{target}: was changed while its replacement was being written, and is left as it is")
    record = {"folder": target.stat().st_ino, "files": old_files}
    write_atomically(new.with_name(_RECORD), json.dumps(record).encode())
    if not _exchange(new, target):
        _switch_by_links(new, target, old_files)


@contextmanager
def _locked(work_folder: Path, target: Path) -> Iterator[None]:
    """Hold a work folder's lock, and raise if another export holds it."""
    with (work_folder / _LOCK).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FramebankError(f"{target}: another export is writing it") from None
        except OSError:
            pass  # this file system has no locks
        yield


def _exchange(first: Path, second: Path) -> bool:
    """Exchange two folders in one step, and say whether the system could."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0


def _switch_by_links(new: Path, target: Path, old_files: Listing) -> None:
    """Carry out steps 1 to 3 of this module's docstring."""
    work_folder = new.parent
    try:
        for name in old_files:
            (work_folder / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(target / name, work_folder / "old" / name)
        os.symlink("old", work_folder / "current")
    except OSError as error:
        cause = f"cannot be replaced in one step here ({error.strerror})"
        raise FramebankError(f"{target}: {cause}; remove it first, or choose another {option('out')}") from error
    _sync_folders(work_folder)
    for name in sorted({*old_files, *listing_of(new)}):
        path = target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in old_files:
            _point(path, _link_text(work_folder, target, name), work_folder)
        else:
            os.symlink(_link_text(work_folder, target, name), path)  # fails if a user's file has taken the name since
    _sync_folders(target)
    _point(work_folder / "current", new.name, work_folder)
    sync(work_folder)


def _link_text(work_folder: Path, target: Path, name: str) -> str:
    """Return the relative path from a name in the target to `current/<name>`."""
    return os.path.relpath(work_folder / "current" / name, (target / name).parent)


def _point(link: Path, text: str, work_folder: Path) -> None:
    """Make `link` a symbolic link to `text` in one step, replacing what is there."""
    os.symlink(text, work_folder / "link")
    os.replace(work_folder / "link", link)


def _sync_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync(Path(folder))


def _settle(work_folder: Path, target: Path) -> None:
    """Finish or undo a replacement, so that the target no longer needs the work folder and that can be deleted."""
    if not (work_folder / _RECORD).exists():
        return
    record = json.loads((work_folder / _RECORD).read_bytes())
    # After an exchange, the old folder lies where the new one was written.
    replaced = work_folder / "new"
    if (work_folder / "current").is_symlink():
        _replace_links(work_folder, target)
    elif replaced.exists() and replaced.stat().st_ino == record["folder"]:
        _return_additions(replaced, target, record["files"])
    _sync_folders(target)
    sync(target.parent)
    (work_folder / _RECORD).unlink()


def _replace_links(work_folder: Path, target: Path) -> None:
    """Carry out step 4 of this module's docstring."""
    for name in listing_of(target):
        path = target / name
        if not path.is_symlink() or os.readlink(path) != _link_text(work_folder, target, name):
            continue
        if path.exists():
            os.replace(work_folder / "current" / name, path)
            continue
        path.unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (target / parent).rmdir()


def _return_additions(replaced: Path, target: Path, old_files: Listing) -> None:
    """Move into the target the files and empty folders that were added to the old folder after its last check."""
    for name, state in listing_of(replaced).items():
        if old_files.get(name) != state:
            kept = target / (f"{name}.kept-{secrets.token_hex(4)}" if os.path.lexists(target / name) else name)
            kept.parent.mkdir(parents=True, exist_ok=True)
            (replaced / name).rename(kept)
    for folder, subfolders, files in os.walk(replaced):
        if not subfolders and not files:
            (target / Path(folder).relative_to(replaced)).mkdir(parents=True, exist_ok=True)
