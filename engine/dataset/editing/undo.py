"""Writing caption files as one step that can be taken back.

Everything is checked first. The step's record, with every file's old and new bytes, is on the disk before any file
changes. Each file is then written at one stroke. So after a kill each is old or new, and undoing works.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ...errors import TagloomError
from ...files import cache_folder, home_folder, numbered, remove_patiently, replace_patiently, write_error
from ...randomness import text_key
from .history import (
    claim_history,
    describe_dataset,
    find_history,
    next_record,
    records_in,
    records_in_dataset,
    remove_if_empty,
)
from .owners import Owners, folder_of, outside
from .records import RecordedFile, extend_record, read_title, write_record
from .text_file import Change
from .undoing import plan_undo
from .writing import SCRATCH, check_writable, content, write_caption

_PATIENCE = 30  # seconds


class UndoStep(NamedTuple):
    record: Path
    title: str


class GrowingStep:
    """One step that is written in parts. If another step or an undo comes between, it goes on as a new one."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._owners = Owners()
        self._record: Path | None = None
        self._size = 0  # of the record, as this left it

    def add(self, title: str, changes: Sequence[Change]) -> None:
        """All of them or, unless the disk fails, none. The title replaces the earlier one."""
        with _locked(self._root):
            for path, old, new in changes:
                if content(path) != old:
                    raise TagloomError("it changed on disk meanwhile, so nothing was written", "Try again.", path)
                check_writable(path, old, new)
            self._note(title, changes)
            _write(changes, "Undo takes back what was written.")

    def _note(self, title: str, changes: Sequence[Change]) -> None:
        links = {folder: outside(self._root, folder) for folder in {folder_of(change.path) for change in changes}}
        start = len(os.path.join(self._root, ""))
        files = []
        images = []
        for path, old, new in changes:
            image, ending = self._owners.split(path)
            size = time = None
            if image:
                status = image.stat()
                size = status.st_size
                time = status.st_mtime_ns
                images.append(image.path)
            name = path[start:].replace(os.sep, "/")
            files.append(RecordedFile(name, old, new, ending, size, time, links[folder_of(path)]))
        for folder, link in links.items():  # each may have been edited as a dataset of its own
            if not link and records_in_dataset(folder):
                claim_history(folder)
        history = claim_history(self._root)
        try:
            if self._record and self._is_last(history, self._record):
                extend_record(self._record, title, files)
            else:
                describe_dataset(history, self._root, images)
                self._record = next_record(history)
                write_record(self._record, title, files)
        except OSError as error:
            then = "The steps for Undo go there, unless TAGLOOM_HOME names another folder."
            raise write_error(error, history, then) from None
        self._size = self._record.stat().st_size

    def _is_last(self, history: Path, record: Path) -> bool:
        return records_in(history)[-1:] == [record] and record.stat().st_size == self._size


def apply_changes(root: str, title: str, changes: Sequence[Change]) -> None:
    """`root` is the dataset's folder."""
    if changes:
        GrowingStep(root).add(title, changes)


def last_step(root: str) -> UndoStep | None:
    records = records_in_dataset(root) or records_in(find_history(root))
    if records:
        return UndoStep(records[-1], read_title(records[-1]))
    return None


def undo(root: str, suffixes: Sequence[str] = ()) -> str:
    """Takes back the last step, and says what that was. `suffixes` are the endings of the dataset's captions."""
    with _locked(root):
        history = claim_history(root)
        if not (step := last_step(root)):
            raise TagloomError("There is nothing to undo.")
        changes, gone = plan_undo(root, step.record, suffixes)
        for change in changes:
            check_writable(*change)
        _write(changes, "Then undo again.")
        for folder in {folder_of(change.path) for change in changes}:
            remove_patiently(Path(folder, SCRATCH))
        if not gone:
            remove_patiently(step.record)
            remove_if_empty(history)
            return f"Undone: {step.title}"
        kept = next(path for path in numbered(history, step.record.stem, ".left") if not path.exists())
        replace_patiently(step.record, kept)
    return (
        f"Undone: {step.title}, but not for captions whose images are gone: {len(gone)}, "
        f"such as {gone[0]}. Their earlier text stays in {kept}"
    )


def _write(changes: Sequence[Change], after_failure: str) -> None:
    try:
        for path, _, new in changes:
            write_caption(path, new)
    except OSError as error:
        raise write_error(error, path, after_failure) from None


@contextmanager
def _locked(root: str) -> Iterator[None]:
    folder = cache_folder() / "tagloom-locks"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{text_key(os.path.realpath(root)):016x}", timeout=_PATIENCE):
            yield
    except Timeout:
        raise TagloomError("Another edit of this dataset is under way", "Try again when it has ended.") from None
    except OSError as error:
        raise write_error(error, error.filename2 or error.filename or home_folder()) from None
