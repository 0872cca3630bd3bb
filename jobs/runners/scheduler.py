"""Handing tasks to workers as they finish, and deciding what to do when one dies. It runs no step."""

import itertools
import logging
import queue
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from framebank.errors import FramebankError, GpuFault, StillAway
from framebank.jobs.runners.backlog import Backlog
from framebank.jobs.runners.gpu_roster import GpuRecord, GpuRoster, keeps_failing
from framebank.jobs.runners.outage_notices import OutageNotices
from framebank.jobs.runners.report import Report
from framebank.jobs.runners.runner import Runner, WorkerHandle
from framebank.pipeline.planning.task import Task
from framebank.pipeline.steps.step import Step
from framebank.pipeline.worker import messages
from framebank.pipeline.worker.messages import Heartbeat, Order, tasks_ahead
from framebank.spelling import option

log = logging.getLogger("framebank")

NVDEC_CHECK_SECONDS = 60
"""How long NVDEC's self-check may take. It needs a few seconds."""
# A video is blamed when it has been the only one open in a worker that died, this many times.
_STRIKES = 3
_STRIKES_IF_FROZEN = 2
# Deaths in a row that no video can be blamed for, beyond one per worker, after which the job gives up.
_UNEXPLAINED_DEATHS = 3
_STOP_GRACE_SECONDS = 20
# A task is early while this many more wait for each lane.
_EARLY_TASKS = 16
_TICK_SECONDS = 0.2
_STAGES_OF_LIMIT = {"decode": ("decode", "resize"), "model": ("model",), "storage": ("open", "store")}


@dataclass
class _PiecesLeft:
    """The progress of one video, shared by the tasks that are its pieces. A video that is not split is one piece."""

    steps: set[int]
    """The numbers of the steps that it lacked."""
    undecoded: int = 1
    uncommitted: int = 1
    failed_steps: set[int] = field(default_factory=set)
    failure: dict[str, Any] | None = None
    """Its line in the report."""
    seconds_by_step: dict[int, float] = field(default_factory=dict)
    edges: set[float] = field(default_factory=set)
    """What the pieces have found, if they find the video's shots."""


@dataclass
class TaskState:
    """What is known of a task from when it leaves the backlog until its rows are on disk."""

    task: Task
    pieces: _PiecesLeft
    strikes: int = 0
    is_suspect: bool = False
    """Whether the video was open in a worker that died."""
    was_decoded: bool = False
    failed_gpus: list[GpuRecord] = field(default_factory=list)
    """The GPU of each fault that came while it had no other video."""


@dataclass
class _WorkerState:
    lanes: int = 0
    """0 until the worker is ready."""
    uncommitted: dict[int, TaskState] = field(default_factory=dict)
    """The worker's tasks, by number."""
    undecoded: set[int] = field(default_factory=set)
    being_read: set[int] = field(default_factory=set)
    committed_early: dict[int, TaskState] = field(default_factory=dict)
    """Tasks whose `Committed` has overtaken their `Decoded`, which another thread of the worker sends."""
    needs_flush: bool = False
    silent_seconds: float = 0
    kill_at: float | None = None
    """When to kill the worker, once it has been told to stop."""
    is_frozen: bool = False
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    gpu: GpuRecord | None = None
    is_parked: bool = False
    """Whether it has not been told to begin, and only keeps Ray from giving its retired GPU to another worker."""
    is_checking_nvdec: bool = False
    gpu_fault: str | None = None

    def release_lane(self, task_number: int) -> None:
        self.undecoded.discard(task_number)
        self.being_read.discard(task_number)


class Scheduler:
    """Keeps a runner's workers busy with `tasks`. `record_failure` is called with the steps that fail for good.

    A task that fails is tried again for each kind of words among the `steps` alone, and for the other steps together.
    """

    _backlog: Backlog

    def __init__(
        self,
        runner: Runner,
        tasks: Generator[Task, None, None],
        report: Report,
        record_failure: Callable[[Task, str], None],
        stall_seconds: float,
        notices: OutageNotices | None = None,
        steps: Sequence[Step] = (),
    ) -> None:
        self._steps = steps
        self.decoded_videos = 0
        self._runner = runner
        self._tasks = tasks
        self._report = report
        self._shown_warnings: set[str] = set()
        self._record_failure = record_failure
        self._frozen_after_seconds = 2 * stall_seconds
        self._workers: dict[WorkerHandle, _WorkerState] = {}
        self._last_heartbeats_of_dead: list[Heartbeat] = []
        self._waiting: deque[TaskState] = deque()
        self._notices = notices or OutageNotices(0)
        self._gpus = GpuRoster()
        self._accused: dict[GpuRecord, list[tuple[TaskState, str]]] = defaultdict(list)
        """The videos on which each GPU failed every time, with the cause. They fail once it stores another video."""
        self._task_numbers = itertools.count()
        self._unexplained_deaths = self._most_workers = 0
        self._first_task_began: float | None = None
        self._began = self._last_check = time.monotonic()

    @property
    def is_all_planned(self) -> bool:
        """Whether `tasks` has ended, so that the report's `to_extract` is final. Ask only once `run` has begun."""
        return self._backlog.is_complete

    def run(self, on_tick: Callable[[], None]) -> None:
        """Run until every video is stored or has failed. However it ends, workers first commit what they have."""
        with closing(Backlog(self._tasks)) as self._backlog:
            try:
                while self._has_work():
                    self._start_workers()
                    self._dispatch()
                    self._listen()
                    self._kill_overdue()
                    self._update_report()
                    on_tick()
                self._settle_accused()
            except KeyboardInterrupt:
                self._notices.announce_stop()
                raise
            finally:
                self._stop_all()

    def _has_work(self) -> bool:
        is_planned = self._backlog.is_complete
        self._refill()
        return not is_planned or bool(self._tasks_left() or any(w.uncommitted for w in self._workers.values()))

    def _tasks_left(self) -> int:
        return len(self._waiting) + len(self._backlog)

    def _refill(self) -> None:
        wanted = 2 * sum(worker.lanes for worker in self._workers.values()) + 64
        for _ in range(10 * wanted):
            if len(self._waiting) >= wanted or (task := self._backlog.take()) is None:
                return
            state = TaskState(task, _PiecesLeft(set(task.missing)))
            if task.error:
                self._fail(state, task.error)
            else:
                self._waiting.append(state)

    def _start_workers(self) -> None:
        if not self._waiting:
            return
        idle = sum(1 for w in self._workers.values() if not w.undecoded and w.kill_at is None and not w.is_parked)
        for _ in range(min(self._runner.room(), self._tasks_left() - idle)):
            self._workers[self._runner.start()] = _WorkerState()
        self._most_workers = max(self._most_workers, len(self._workers))

    def _dispatch(self) -> None:
        for handle, worker in self._workers.items():
            if worker.is_parked and worker.gpu and not worker.gpu.is_retired:
                worker.is_parked = False
                handle.send(Order.BEGIN if worker.gpu.has_nvdec else Order.BEGIN_WITHOUT_NVDEC)
        ready = [
            (handle, worker) for handle, worker in self._workers.items() if worker.lanes and worker.kill_at is None
        ]
        # A worker that is still to come counts as one lane.
        all_lanes = sum(worker.lanes for _, worker in ready)
        all_lanes += len(self._workers) - len(ready) + (self._runner.room() if self._waiting else 0)
        for handle, worker in sorted(ready, key=lambda pair: len(pair[1].undecoded) / pair[1].lanes):
            # The rows of a worker that waits for the store pile up in its memory.
            if self._notices.is_waiting(handle):
                continue
            while self._waiting and self._accepts(worker, self._waiting[0], all_lanes):
                state, number = self._waiting.popleft(), next(self._task_numbers)
                if not self._drop_failed_steps(state):
                    continue
                may_share = self._backlog.is_complete and all_lanes > 1
                spare_lanes = all_lanes // (self._tasks_left() + 1) if may_share else 0
                worker.uncommitted[number] = state
                worker.undecoded.add(number)
                worker.needs_flush = True
                task = state.task._replace(number=number, spare_lanes=spare_lanes, is_suspect=state.is_suspect)
                handle.send(task._replace(is_early=self._tasks_left() >= _EARLY_TASKS * all_lanes))
            # An idle worker leaves a task waiting only because of a suspect.
            if worker.needs_flush and not worker.undecoded and (self._waiting or not self._backlog):
                worker.needs_flush = False
                handle.send(Order.FLUSH)

    def _accepts(self, worker: _WorkerState, state: TaskState, all_lanes: int) -> bool:
        # Another GPU shows whether the video or the GPU is at fault.
        if worker.gpu in state.failed_gpus and any(
            other.lanes and other.kill_at is None and other.gpu not in state.failed_gpus
            for other in self._workers.values()
        ):
            return False
        # A GPU computes while its lanes go on, so there a video is not done with until it is committed.
        unfinished = worker.uncommitted if worker.gpu else worker.undecoded
        # A suspect runs with nothing beside it, so that a death points at it and loses nothing else.
        if state.is_suspect or any(worker.uncommitted[number].is_suspect for number in itertools.islice(unfinished, 1)):
            return not unfinished
        # One task in reserve hides the round trip, but near the end it would wait while another lane idles.
        reserve = 1 if self._tasks_left() > 2 * all_lanes else 0
        if state.task.source.is_remote():
            # A worker downloads what it holds in reserve. It never holds more than its share of what is left.
            reserve = min(tasks_ahead(worker.lanes), self._tasks_left() * worker.lanes // all_lanes)
        return len(worker.undecoded) < worker.lanes + reserve

    def _listen(self) -> None:
        """Handle the workers' events, waiting at most a tick for the first."""
        if not self._workers:
            wait = time.sleep if self._waiting else self._backlog.wait
            wait(_TICK_SECONDS)
            return
        try:
            self._handle(*self._runner.events.get(timeout=_TICK_SECONDS))
            for _ in range(self._runner.events.qsize()):
                self._handle(*self._runner.events.get_nowait())
        except queue.Empty:
            pass

    def _handle(self, handle: WorkerHandle, event: messages.Event) -> None:
        worker = self._workers.get(handle)
        if worker is None:
            return
        worker.silent_seconds = 0
        match event:
            case messages.Started(number) | messages.Split(number) | messages.Found(number) if (
                number not in worker.uncommitted
            ):
                pass  # the task has failed meanwhile, as when its lane was reported stuck and then woke
            case messages.Seated(gpu):
                worker.gpu, worker.is_parked = self._gpus.record_of(gpu), True
            case messages.CheckingNvdec():
                worker.is_checking_nvdec = True
            case messages.Waiting(place, fault):
                self._notices.note(handle, place, fault)
            case messages.Ready(lanes, description, warnings):
                worker.lanes, worker.is_checking_nvdec = lanes, False
                for warning in warnings:
                    if warning not in self._shown_warnings:
                        self._shown_warnings.add(warning)
                        log.warning("%s", warning)
                self._report.workers.append(description | {"lanes": lanes})
            case Heartbeat():
                worker.heartbeat = event
            case messages.Started(number):
                self._first_task_began = self._first_task_began or time.monotonic()
                worker.being_read.add(number)
            case messages.Decoded(number, video_seconds):
                worker.release_lane(number)
                if state := worker.uncommitted.get(number) or worker.committed_early.pop(number, None):
                    self._count_decoded(state, video_seconds)
            case messages.Split(number, tasks):
                worker.release_lane(number)
                state = worker.uncommitted.pop(number)
                if error := tasks[0].error:
                    self._fail(state, error)
                else:
                    self._replace(state, tasks)
            case messages.Found(number, edges):
                worker.uncommitted[number].pieces.edges.update(edges)
            case messages.Committed(numbers, rows):
                self._count_committed(worker, numbers, rows)
            case messages.Failed(number, error, stuck):
                worker.release_lane(number)
                if number in worker.uncommitted:
                    self._divide_or_fail(worker.uncommitted.pop(number), error)
                if stuck:
                    self._stop(handle, worker)
            case messages.Fatal(GpuFault() as fault):
                worker.gpu_fault = worker.gpu_fault or str(fault)
                self._stop(handle, worker)
            case messages.Fatal(error) if worker.gpu_fault or (worker.kill_at and isinstance(error, StillAway)):
                log.debug("while a worker stops: %s", error)
            case messages.Fatal(error):
                raise error
            case messages.Died():
                self._handle_death(handle, event)

    def _count_decoded(self, state: TaskState, video_seconds: float) -> None:
        if not state.was_decoded and not state.task.only_finds_shots:
            state.was_decoded = True
            state.pieces.undecoded -= 1
            seconds = state.pieces.seconds_by_step
            self._report.video_seconds -= max(seconds.values(), default=0)
            seconds.update({number: seconds.get(number, 0) + video_seconds for number in state.task.missing})
            self._report.video_seconds += max(seconds.values(), default=0)
            self.decoded_videos += state.pieces.undecoded == 0

    def _count_committed(self, worker: _WorkerState, task_numbers: list[int], rows: int) -> None:
        self._report.rows += rows
        for number in task_numbers:
            if state := worker.uncommitted.pop(number, None):
                if number in worker.undecoded:
                    worker.committed_early[number] = state
                worker.release_lane(number)
                self._unexplained_deaths = 0
                if worker.gpu:
                    worker.gpu.note_stored()
                    self._fail_accused(worker.gpu)
                self._end(state)

    def _replace(self, state: TaskState, tasks: list[Task], are_suspects: bool = False) -> None:
        """Queue tasks that do the work of one."""
        pieces, was_decoded = state.pieces, state.was_decoded
        pieces.undecoded += 0 if was_decoded else len(tasks) - 1
        pieces.uncommitted += len(tasks) - 1
        states = [TaskState(task, pieces, is_suspect=are_suspects, was_decoded=was_decoded) for task in tasks]
        self._waiting.extendleft(reversed(states))

    def _end(self, state: TaskState) -> None:
        """End a task. After a video's last, count the video, or queue the steps that have waited for its shots."""
        task, pieces = state.task, state.pieces
        pieces.uncommitted -= 1
        if pieces.uncommitted or not (good_steps := pieces.steps - pieces.failed_steps):
            return
        self._report.shots_found += task.finding is not None and task.finding.step_number in good_steps
        if task.only_finds_shots:
            later = _with_steps(task, good_steps) if pieces.failed_steps else task.after_finding(pieces.edges)
            pieces.undecoded = pieces.uncommitted = 1
            self._waiting.appendleft(TaskState(later._replace(piece=None), pieces))
            return
        self._report.add_stored(task)
        if pieces.failure:
            pieces.failure["steps"] = sorted({self._steps[number].spec.step for number in pieces.failed_steps})

    def _drop_failed_steps(self, state: TaskState) -> bool:
        """Leave out the steps that another piece has failed in. Return False if that ends the task."""
        if not (failed := state.pieces.failed_steps):
            return True
        if state.task.only_finds_shots or state.task.missing.keys() <= failed:
            self._end(state)
            return False
        state.task = _with_steps(state.task, state.task.missing.keys() - failed)
        return True

    def _divide_or_fail(self, state: TaskState, error: str) -> None:
        """Find out which steps a failure is of, so that it does not cost the others."""
        groups: dict[str, set[int]] = defaultdict(set)
        for number in sorted(state.task.missing):
            groups[_group_of(self._steps[number]) if self._steps else ""].add(number)
        if state.task.only_finds_shots:
            self._fail(state, error, groups[""])
        elif len(groups) > 1:
            self._replace(state, [_with_steps(state.task, numbers) for numbers in groups.values()], state.is_suspect)
        else:
            self._fail(state, error)

    def _fail(self, state: TaskState, error: str, steps: set[int] | None = None) -> None:
        """Fail a task's steps, or some of them. The report has one line for a video."""
        pieces = state.pieces
        if new := (steps or state.task.missing.keys()) - pieces.failed_steps:
            pieces.failed_steps |= new
            self._record_failure(_with_steps(state.task, new), error)
            if pieces.failure is None:
                pieces.failure = self._report.add_failure(state.task, error)
            elif error not in pieces.failure["error"]:
                pieces.failure["error"] += f"; and {error}"
        self._end(state)

    def _handle_death(self, handle: WorkerHandle, death: messages.Died) -> None:
        """Queue a dead worker's tasks again. Those whose files it had open become suspects, and in the end fail."""
        worker = self._workers.pop(handle)
        self._last_heartbeats_of_dead.append(worker.heartbeat)
        self._notices.forget(handle)
        # To Ray, an actor that the driver has killed looks like one whose machine went away.
        is_blameless = death.blameless and worker.kill_at is None
        if worker.gpu and is_blameless:
            self._acquit_accused(worker.gpu)
            self._gpus.note_gone(worker.gpu)
        suspects = []
        if worker.gpu and worker.is_checking_nvdec and not is_blameless:
            self._switch_nvdec_off(worker, worker.gpu, death)
        elif worker.gpu_fault:
            self._handle_gpu_fault(worker, worker.gpu or self._gpus.record_of("the GPU"), worker.gpu_fault)
        elif worker.is_frozen or worker.kill_at is None:
            self._report.workers_lost += 1
            cause = f"no sign of life in {self._frozen_after_seconds:g} s" if worker.is_frozen else death.cause
            log.warning("a worker died (%s); its unfinished videos run again", cause)
            suspects = [] if is_blameless else [worker.uncommitted.pop(number) for number in worker.being_read]
            self._unexplained_deaths += not suspects and not is_blameless
            if self._unexplained_deaths >= _UNEXPLAINED_DEATHS + self._most_workers:
                raise FramebankError(f"workers keep dying ({cause}) with no video to blame; is memory short?")
        self._waiting.extendleft(reversed(worker.uncommitted.values()))
        for state in suspects:
            state.is_suspect = True
            state.strikes += len(suspects) == 1
            if state.strikes >= (_STRIKES_IF_FROZEN if worker.is_frozen else _STRIKES):
                verb = "hangs" if worker.is_frozen else "crashes"
                self._divide_or_fail(state, f"it {verb} the decoder: {cause}, in each of {state.strikes} attempts")
            else:
                self._waiting.appendleft(state)

    def _switch_nvdec_off(self, worker: _WorkerState, gpu: GpuRecord, death: messages.Died) -> None:
        if worker.is_frozen or worker.gpu_fault or worker.kill_at is None:
            gpu.has_nvdec = False
            cause = f"no end in {NVDEC_CHECK_SECONDS:g} s" if worker.is_frozen else worker.gpu_fault or death.cause
            advice = f"{option('decoder', 'pyav-cpu')} skips the check"
            log.warning("%s: NVDEC's self-check failed (%s), so the CPU decodes for it; %s", gpu.name, cause, advice)

    def _handle_gpu_fault(self, worker: _WorkerState, gpu: GpuRecord, cause: str) -> None:
        """Make suspects of the videos that had begun. The fault counts against the GPU, unless one video repeats it."""
        self._report.workers_lost += 1
        log.warning("%s failed (%s); its worker is replaced, and its unfinished videos run again", gpu.name, cause)
        begun = [n for n in worker.uncommitted if n in worker.being_read or n not in worker.undecoded]
        for number in begun:
            worker.uncommitted[number].is_suspect = True
        if len(begun) == 1:
            (state := worker.uncommitted[begun[0]]).failed_gpus.append(gpu)
            if len(state.failed_gpus) >= _STRIKES:
                self._accused[gpu].append((worker.uncommitted.pop(begun[0]), cause))
            if len(state.failed_gpus) > 1:
                return
        self._gpus.note_fault(gpu, cause, at_start=not worker.lanes)
        if gpu.is_retired:
            self._acquit_accused(gpu)

    def _acquit_accused(self, gpu: GpuRecord) -> None:
        for state, _ in self._accused.pop(gpu, ()):
            state.failed_gpus.clear()
            self._waiting.appendleft(state)

    def _fail_accused(self, gpu: GpuRecord) -> None:
        for state, cause in self._accused.pop(gpu, ()):
            state.failed_gpus[0].excuse()
            self._fail(state, f"it makes the GPU fail: {cause}, in each of {_STRIKES} attempts")

    def _settle_accused(self) -> None:
        """Blame the videos that are still accused at the end, unless their GPU has failed on all of several."""
        for gpu, accused in list(self._accused.items()):
            if len(accused) > 1 and not gpu.has_stored:
                raise keeps_failing(gpu, accused[0][1])
            self._fail_accused(gpu)

    def _kill_overdue(self) -> None:
        now = time.monotonic()
        # Time in which the driver itself did not run is not the workers' silence.
        passed_seconds, self._last_check = min(now - self._last_check, 5 * _TICK_SECONDS), now
        for handle, worker in self._workers.items():
            worker.silent_seconds += passed_seconds if worker.lanes or worker.is_checking_nvdec else 0
            limit = NVDEC_CHECK_SECONDS if worker.is_checking_nvdec else self._frozen_after_seconds
            if worker.kill_at is None and worker.silent_seconds > limit:
                worker.is_frozen, worker.kill_at = True, now
            if worker.kill_at is not None and now >= worker.kill_at:
                handle.kill()

    def _stop(self, handle: WorkerHandle, worker: _WorkerState) -> None:
        if worker.kill_at is None:
            worker.kill_at = time.monotonic() + (_STOP_GRACE_SECONDS if worker.lanes else 0)
            handle.send(Order.STOP)

    def _stop_all(self) -> None:
        self._update_report()
        working_seconds = self._report.working_seconds
        for handle, worker in self._workers.items():
            self._stop(handle, worker)
        give_up_at = time.monotonic() + _STOP_GRACE_SECONDS + 5
        while self._workers and time.monotonic() < give_up_at:
            self._kill_overdue()
            try:
                self._listen()
            except FramebankError as error:
                log.debug("while stopping: %s", error)
        self._update_report()
        self._report.working_seconds = working_seconds

    def _update_report(self) -> None:
        report = self._report
        report.to_extract = self._backlog.planned
        if self._first_task_began:
            report.startup_seconds = self._first_task_began - self._began
            report.working_seconds = time.monotonic() - self._first_task_began
        seconds: dict[str, float] = {}
        pictures, cpu_fallbacks = Counter[str](), Counter[str]()
        for heartbeat in (*self._last_heartbeats_of_dead, *(worker.heartbeat for worker in self._workers.values())):
            pictures.update(heartbeat.pictures)
            cpu_fallbacks.update(heartbeat.cpu_fallbacks)
            for stage, spent in heartbeat.stage_seconds.items():
                seconds[stage] = seconds.get(stage, 0) + spent
        report.stage_seconds, report.pictures, report.cpu_fallbacks = seconds, dict(pictures), dict(cpu_fallbacks)
        if seconds:
            totals = {
                limit: sum(seconds.get(stage, 0) for stage in stages) for limit, stages in _STAGES_OF_LIMIT.items()
            }
            report.limit = max(totals, key=totals.__getitem__)


def _group_of(step: Step) -> str:
    """Name the steps that fail together. Those that share the decoded pictures have no name."""
    return step.spec.step if step.spec.has_words or not step.needs_picture() else ""


def _with_steps(task: Task, numbers: Set[int]) -> Task:
    finding = task.finding if task.finding and task.finding.step_number in numbers else None
    return task._replace(missing={n: rows for n, rows in task.missing.items() if n in numbers}, finding=finding)
