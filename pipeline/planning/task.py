"""A task: what one video still lacks. The planner makes it, a runner carries it, and a worker does it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from framebank.pipeline.sources.sidecars import Sidecars
from framebank.pipeline.sources.source import Source
from framebank.pipeline.steps.shot_finding import clear_of, shots_between
from framebank.pipeline.steps.subtitle_reading import SUBTITLES
from framebank.pipeline.store.format.entries import Entry, FileState, Identity, Shot, shots_digest
from framebank.pipeline.store.spec import FeatureSpec

if TYPE_CHECKING:
    from framebank.pipeline.decode.timeline import Timeline


class MissingRows(NamedTuple):
    """The rows that one step has yet to make for a video."""

    generation: int
    shots: list[Shot] | None = None
    already_stored: tuple[tuple[int, int], ...] = ()
    """Ranges of row numbers that an interrupted job left under this generation."""
    shots_made_for: tuple[str, float] | None = None
    """If a table's shots may be those of the file's earlier content: the table, and that content's duration."""


class Finding(NamedTuple):
    """The finding of a video's shots, which its other steps wait for."""

    step_number: int
    for_steps: tuple[int, ...]
    """The steps that sample those shots."""
    stored_boundaries: tuple[float, ...] = ()
    """Those in the rows that an interrupted job left."""
    decided: tuple[Shot, ...] = ()
    """The shots of the file's earlier content that have columns, or were removed."""


class Piece(NamedTuple):
    """The rows of a long video that begin in a range of its frames."""

    timeline: Timeline
    first_frame: int
    stop_frame: int


class Task(NamedTuple):
    """The work to do on one video. The planner makes a task, and the scheduler and the worker add to it."""

    # From the planner.
    source: Source
    identity: Identity
    missing: dict[int, MissingRows]
    """By the step's position in the job."""
    state: FileState | None = None
    """Set if the file must still be in this state, as when new chunks will be joined to stored ones."""
    error: str | None = None
    """Set if the video has failed before reaching a worker."""
    original: Entry | None = None
    """Set if the source is a copy of a stored file. The rows are stored under that file."""
    replaces: bool = False
    """Whether the store has rows of other content under this id."""
    renews: bool = False
    """Whether a feature that is to get rows has some of this video already."""
    was_sound: bool = False
    """Whether the file had no picture when it was last read. If it still has none, steps that need one are left out."""
    finding: Finding | None = None
    """Set if one of the missing steps finds the video's shots, in a pass that has other steps too."""
    sidecars: Sidecars = Sidecars()
    """The subtitle files beside the video, if one of the missing steps reads them."""

    # From the scheduler, when it sends the task.
    number: int = -1
    """The worker's events refer to the task by this."""
    spare_lanes: int = 0
    """How many lanes would otherwise be idle, and could share this video."""
    is_early: bool = False
    """Whether so many tasks wait behind this one that a long video leaves no tail at the job's end."""
    is_suspect: bool = False
    """Whether the video was open in a worker that died."""

    # From a worker.
    piece: Piece | None = None
    """Set, with `state`, on each of the tasks into which a lane has split a long video."""
    copy: str | None = None
    """The path of the worker's download of a remote source."""

    @property
    def only_finds_shots(self) -> bool:
        """Whether this is a piece of a long video whose other steps follow when all its pieces are done."""
        return self.finding is not None and self.piece is not None

    def inputs_digest(self, step_number: int, spec: FeatureSpec) -> int:
        """Return an entry's `shots_digest`, which stands for what a step's rows are made from besides the file."""
        return self.sidecars.digest if spec == SUBTITLES else shots_digest(self.missing[step_number].shots)

    def after_finding(self, edges: Iterable[float]) -> Task:
        """Return the task for the other steps. `edges` are the video's start, its end, and the new boundaries."""
        assert self.finding
        step_number, for_steps, stored_boundaries, decided = self.finding
        shots = clear_of(shots_between([*edges, *stored_boundaries], self.identity.id), decided)
        missing = {
            number: rows._replace(shots=shots) if number in for_steps else rows
            for number, rows in self.missing.items()
            if number != step_number
        }
        return self._replace(missing=missing, finding=None, piece=None)
