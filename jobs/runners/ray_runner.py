"""The Ray runner. Each actor holds a slot and runs the local runner's worker process in it.

So a decoder that crashes or freezes takes down a child, and the actor can still say how it ended.
"""

import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from framebank.errors import FramebankError, UsageError
from framebank.jobs.runners import hardware
from framebank.jobs.runners.local import LocalRunner
from framebank.jobs.runners.preflight import Preflight
from framebank.jobs.runners.private_ray import connected
from framebank.jobs.runners.runner import Events, WorkerHandle
from framebank.pipeline.planning.task import Task
from framebank.pipeline.sources.source import Source
from framebank.pipeline.worker.messages import Died, Event, Fatal, Order, Setup, Slot
from framebank.spelling import option
from framebank.system.devices import local_devices
from framebank.system.resources import usable_cores, usable_memory

log = logging.getLogger("framebank")

_SURVEY_SECONDS = 2
# Long enough for an autoscaler to bring up a node.
_PATIENCE_SECONDS = 1800


class RayRunner:
    """Starts workers as Ray actors, and follows the cluster as nodes come and go."""

    name = "ray"

    def __init__(self, setup: Setup, address: str, device: str, workers: int | None, sources: Iterable[Source]) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"with Ray, {option('device')} is auto, cpu or cuda, not {device}")
        self.events: Events = queue.SimpleQueue()
        self._workers = workers
        self._is_private = address == "local"
        # Ray counts GPUs that torch cannot use, and memory beyond a batch job's share.
        if self._is_private and local_devices(device) == ["cpu"]:
            device = "cpu"
        self._most_memory = usable_memory() if self._is_private else math.inf
        self._actors: set[_Actor] = set()
        self._preflight = Preflight.of(setup, sources)
        self._worker_bytes = hardware.worker_bytes(setup.steps)
        self._lane_bytes = hardware.lane_bytes(setup.steps)
        with ExitStack() as stack:
            self._ray = stack.enter_context(connected(address, max(usable_cores(), workers or 1)))
            self._on_gpus = device == "cuda" or (device == "auto" and "GPU" in self._ray.cluster_resources())
            self._check_nodes()
            self._stack = stack.pop_all()
        self._actor_class = self._ray.remote(max_concurrency=2)(SlotHolder)
        self._surveyed = self._last_had_slot = time.monotonic()
        self._survey()

    def room(self) -> int:
        now = time.monotonic()
        self._actors = {actor for actor in self._actors if not actor.is_dead}
        if now - self._surveyed > _SURVEY_SECONDS:
            self._surveyed = now
            self._survey()
        if any(actor.node for actor in self._actors):
            self._last_had_slot = now
        elif now - self._last_had_slot > _PATIENCE_SECONDS:
            raise FramebankError(f"the cluster has had no room for a worker in {_PATIENCE_SECONDS // 60} minutes")
        return max(0, self._capacity - len(self._actors))

    def start(self) -> WorkerHandle:
        actor = self._actor_class.options(num_cpus=self._cpus, num_gpus=self._gpus)
        slot_on = functools.partial(self._slot_on, self._cpus, self._gpus)
        handle = _Actor(self._ray, actor.remote(), self._preflight, slot_on, self.events)
        self._actors.add(handle)
        return handle

    def close(self) -> None:
        for actor in self._actors:
            actor.kill()
        for actor in self._actors:
            actor.join()
        self._stack.close()

    def _slot_on(self, cpus: int, gpus: float, node_id: str) -> Slot:
        """Return the slot of a worker that reserved these resources, once Ray has chosen its node.

        A GPU's worker takes its GPU's share of that node's cores. It may have reserved fewer, since it asked before
        the node had joined, or beside a smaller node.
        """
        resources = [node["Resources"] for node in self._nodes() if gpus and node["NodeID"] == node_id]
        shares = [int(node.get("CPU", 0) * gpus / node["GPU"]) for node in resources]
        return Slot("cuda:0" if gpus else "cpu", max(1, cpus, *shares))

    def _nodes(self) -> list[dict[str, Any]]:
        wanted = "GPU" if self._on_gpus else "CPU"
        return [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get(wanted, 0) >= 1]

    def _survey(self) -> None:
        """Work out how many workers the cluster holds, and which resources each asks of Ray.

        All workers ask for the smallest slot, so that Ray may put any of them on any node.
        """
        nodes = [node["Resources"] for node in self._nodes()]
        asked = self._workers if self._is_private else None
        self._gpus: float = 0
        if self._on_gpus:
            per_gpu = -(-(asked or 1) // int(sum(node["GPU"] for node in nodes) or 1))
            # Ray counts resources in ten-thousandths, and the shares must not add up to more than one.
            self._gpus = int(10_000 / per_gpu) / 10_000
            counts, lanes = [int(node["GPU"]) * per_gpu for node in nodes], []
        else:
            shares = ((int(node["CPU"]), min(node.get("memory", 0), self._most_memory)) for node in nodes)
            slots = [hardware.slots("cpu", *share, self._worker_bytes, asked, self._lane_bytes) for share in shares]
            counts, lanes = [len(of_node) for of_node in slots], [of_node[0].cores for of_node in slots]
        cores = (int(node.get("CPU", 0) // count) for node, count in zip(nodes, counts, strict=True))
        self._cpus = min([*cores, *lanes], default=1)
        # One worker more than fits is what tells an autoscaler to grow.
        self._capacity = min(self._workers or 10**9, sum(counts) + (not self._is_private))

    def _check_nodes(self) -> None:
        """Run the preflight check on every node, so that a wrong mount stops the job before any work."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray, nodes = self._ray, self._nodes()
        if not nodes:
            log.warning("the cluster has no %s yet; waiting for one", "GPU" if self._on_gpus else "CPU")
        check = ray.remote(num_cpus=0, max_retries=0)(_problem_of)
        pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        answers = [check.options(scheduling_strategy=strategy).remote(self._preflight) for strategy in pinned]
        for node, answer in zip(nodes, answers, strict=True):
            try:
                problem = ray.get(answer)
            except ray.exceptions.RayTaskError as error:
                problem = f"the node {node['NodeManagerHostname']} cannot run framebank: {error.cause!r:.300}"
            except ray.exceptions.RayError:
                continue  # it has left since the survey
            if problem:
                raise FramebankError(problem)


def _problem_of(preflight: Preflight) -> str | None:
    try:
        preflight.check()
    except FramebankError as error:
        return str(error)
    return None


class SlotHolder:
    """The Ray actor that runs one worker process. One of its threads waits in `poll` while the other takes messages."""

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def begin(self, preflight: Preflight, slot: Slot) -> str | None:
        """Check the node, which may have joined late, and start the worker. Return the problem, if there is one."""
        try:
            self._runner = LocalRunner(preflight.check(before_worker=True), [slot])
        except FramebankError as error:
            return str(error)
        self._child = self._runner.start()
        return None

    def send(self, messages: list[Task | Order]) -> None:
        for message in messages:
            self._child.send(message)

    def poll(self) -> list[Event]:
        return [event for _, event in _drain(self._runner.events)]


class _Actor:
    """The driver's end of a `SlotHolder`."""

    def __init__(
        self, ray: Any, actor: Any, preflight: Preflight, slot_on: Callable[[str], Slot], events: Events
    ) -> None:
        self.node: str | None = None
        self.is_dead = False
        self._ray = ray
        self._actor = actor
        self._outbox: queue.SimpleQueue[Task | Order | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._reader = threading.Thread(target=self._read, args=(preflight, slot_on, events), daemon=True)
        self._reader.start()

    def send(self, message: Task | Order) -> None:
        self._outbox.put(message)

    def kill(self) -> None:
        self._ray.kill(self._actor)

    def join(self) -> None:
        """Wait for the threads to end, since Ray aborts the process if a thread calls it after its shutdown."""
        for thread in (self._reader, self._writer):
            if thread.is_alive():
                thread.join(10)

    def _write(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            while None not in (messages := _drain(self._outbox)):
                self._ray.get(self._actor.send.remote(messages))

    def _read(self, preflight: Preflight, slot_on: Callable[[str], Slot], events: Events) -> None:
        ray, death = self._ray, None
        try:
            self.node = node_id = ray.get(self._actor.node.remote())
            if problem := ray.get(self._actor.begin.remote(preflight, slot_on(node_id))):
                events.put((self, Fatal(FramebankError(problem))))
                death = Died(problem, blameless=True)
            self._writer.start()
            while death is None:
                for event in ray.get(self._actor.poll.remote()):
                    if isinstance(event, Died):
                        death = event
                    else:
                        events.put((self, event))
        except ray.exceptions.RayError as error:
            # A file can exhaust a node's memory, but it cannot otherwise reach the actor.
            may_be_a_files_fault = isinstance(error, ray.exceptions.OutOfMemoryError | ray.exceptions.RayTaskError)
            death = Died(
                f"Ray lost it: {type(error).__name__}", blameless=self.node is not None and not may_be_a_files_fault
            )
        self._outbox.put(None)
        self.kill()
        self.is_dead = True
        events.put((self, death))


def _drain(waiting: "queue.SimpleQueue[Any]") -> list[Any]:
    """Wait for one item, and return it with all others that are there."""
    items = [waiting.get()]
    return items + [waiting.get() for _ in range(waiting.qsize())]
