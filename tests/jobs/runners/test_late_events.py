"""Events that reach the scheduler after it has settled their task."""

import queue
import threading

import pytest

from framebank.jobs.runners.report import Report
from framebank.jobs.runners.scheduler import Scheduler
from framebank.pipeline.planning.task import MissingRows, Task
from framebank.pipeline.sources.local import LocalFile
from framebank.pipeline.store.format.entries import Identity
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker import thread_lane, worker
from framebank.pipeline.worker.messages import Committed, Decoded, Died, Failed, Order, Ready, Split, Started
from tests.archives import extract
from tests.videos import write_video


class ScriptedRunner:
    """Its workers have one lane. They answer the first task as `script` says, and any other as a sound worker."""

    name = "scripted"

    def __init__(self, script):
        self.events, self.script, self.workers = queue.SimpleQueue(), script, set()

    def room(self):
        return 1 - len(self.workers)

    def start(self):
        self.workers.add(handle := ScriptedWorker(self))
        self.events.put((handle, Ready(1, {})))
        return handle


class ScriptedWorker:
    def __init__(self, runner):
        self.runner = runner

    def send(self, message):
        if self not in self.runner.workers or message is Order.FLUSH:
            return
        if message is Order.STOP:
            events = [Died("exit status 0")]
        elif (number := message.number) == 0:
            events = self.runner.script(message)
        else:
            events = [Started(number), Decoded(number, 5), Committed([number], 5)]
        for event in events:
            self.runner.events.put((self, event))
        if isinstance(events[-1], Died):
            self.runner.workers.remove(self)


def run(script):
    """Run the videos `a` and `b`. Return the report, the ids that failed, and how many videos were decoded."""
    report, failed = Report("run", []), []
    tasks = (Task(LocalFile(name), Identity(name, 0, 0), {0: MissingRows(1)}) for name in "ab")
    scheduler = Scheduler(ScriptedRunner(script), tasks, report, lambda task, _: failed.append(task), 60)
    scheduler.run(lambda: None)
    return report, [task.identity.id for task in failed], scheduler.decoded_videos


LATE = {
    "split": lambda task: [Split(0, [task, task])],
    "started": lambda _: [Started(0), Died("Killed")],
    "decoded": lambda _: [Decoded(0, 5)],
    "committed": lambda _: [Committed([0], 0)],
    "failed": lambda _: [Failed(0, "again")],
}


@pytest.mark.parametrize("stuck", [True, False])
@pytest.mark.parametrize("late", LATE)
def test_a_task_that_has_failed_stays_failed_and_costs_no_other(late, stuck):
    report, failed, decoded = run(lambda task: [Started(0), Failed(0, "it hangs", stuck), *LATE[late](task)])
    assert (failed, report.extracted, report.video_seconds, decoded) == (["a"], 1, 5, 1)


def test_a_commit_that_overtakes_the_lane_loses_no_count():
    report, failed, decoded = run(lambda _: [Started(0), Committed([0], 5), Decoded(0, 5)])
    assert (failed, report.extracted, report.video_seconds, decoded) == ([], 2, 10, 2)


@pytest.mark.slow
@pytest.mark.usefixtures("here", "in_process")
@pytest.mark.parametrize("seconds", [2, 600], ids=["whole", "in pieces"])
def test_a_lane_that_wakes_after_it_was_reported_stuck_stores_nothing(monkeypatch, seconds):
    write_video("v.mp4", seconds, rate=1)
    told_to_stop, has_ended = threading.Event(), threading.Event()
    timeline_of, receive, run_lane = thread_lane.timeline_of, worker.Worker.receive, thread_lane.ThreadLane.run

    def run_and_say_so(*given):
        try:
            yield from run_lane(*given)
        finally:
            has_ended.set()

    def stop_once_the_lane_has_ended(self, message):
        if message is Order.STOP:
            told_to_stop.set()
            has_ended.wait(30)
            receive(self, Order.FLUSH)
        receive(self, message)

    monkeypatch.setattr(thread_lane, "timeline_of", lambda *given: told_to_stop.wait(30) and timeline_of(*given))
    monkeypatch.setattr(thread_lane.ThreadLane, "run", run_and_say_so)
    monkeypatch.setattr(worker.Worker, "receive", stop_once_the_lane_has_ended)
    report = extract("v.mp4", stall_seconds=1, workers=1)
    assert (report.failed, report.extracted, report.rows) == (1, 0, 0)
    assert "hangs the decoder" in report.failures[0]["error"]
    assert not Store("store").has_video("v")
