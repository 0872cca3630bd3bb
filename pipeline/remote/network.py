"""What all requests share: a time limit, retries with back-off, their errors, and running them in parallel."""

import errno
import functools
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from framebank.pipeline.remote.urls import without_secrets
from framebank.system.environment import setting

Item = TypeVar("Item")
Result = TypeVar("Result")
Guard = Callable[[str, Callable[[], Any]], Any]

REQUESTS_AT_ONCE = 16
_FIRST_PAUSE_SECONDS = 0.25
# Each silence has taken a whole timeout, and a user may be waiting.
_RETRIED_SILENCES = 2
_MOST_RETRY_AFTER_SECONDS = 120
# An attempt that has added this much to a download does not count against the retries.
_PROGRESS_BYTES = 64 << 10
_SIGN_OF_LIFE_SECONDS = 0.1
_guard: ContextVar[Guard | None] = ContextVar("guard", default=None)
_sign_of_life: ContextVar[Callable[[], None] | None] = ContextVar("sign_of_life", default=None)


class Transient(Exception):
    """A request failed in a way that may not happen again. The message is the cause."""

    def __init__(self, fault: str, retry_after_seconds: float = 0) -> None:
        super().__init__(fault)
        self.retry_after_seconds = retry_after_seconds


class Silence(Transient):
    def __init__(self) -> None:
        super().__init__("the server does not answer in time")


class Unreachable(Transient):
    def __init__(self) -> None:
        super().__init__("the server cannot be reached")


class ObjectChanged(OSError):
    """An object no longer has the ETag that it was listed with."""


def changed(url: str, or_else: str = "") -> ObjectChanged:
    return ObjectChanged(errno.ESTALE, f"it changed while it was being read{or_else}", url)


def missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "there is no such object", url)


def is_transient(status: int) -> bool:
    """Tell whether an HTTP status means throttling, or a fault of the server that may pass."""
    return status in (408, 429) or (status >= 500 and status != 501)


def timeout_seconds() -> float:
    """Return for how long a server may send nothing before the request is made again."""
    return max(0.1, setting("FRAMEBANK_NETWORK_TIMEOUT", 20))


def with_retries(address: str, attempt: Callable[[], Result], received: Callable[[], int] = int) -> Result:
    """Call `attempt` until it does not raise `Transient`. A fault that outlasts the retries causes an OSError.

    `received` tells how many bytes a download has so far.

    Buckets use this loop too, with obstore's `retry_config` turned off. obstore does not retry a listing whose body
    breaks off, a conditional write whose answer is lost, or S3's `RequestTimeout`. It raises the same `GenericError`
    for those as for faults that it did retry, so a loop around its loop would multiply the retries.
    """

    def keep_trying() -> Result:
        retries, furthest = int(setting("FRAMEBANK_NETWORK_RETRIES", 6)), 0
        faults: list[Transient] = []
        while True:
            try:
                return attempt()
            except Transient as fault:
                if received() >= furthest + _PROGRESS_BYTES:
                    faults, furthest = [], received()
                faults.append(fault)
            retried = len(faults) - 1
            # A server that limits its rate may turn a request away many times. Only the time that it asks for counts.
            asked_seconds = sum(max(1, fault.retry_after_seconds) for fault in faults if fault.retry_after_seconds)
            if (
                sum(not fault.retry_after_seconds for fault in faults) > retries
                or sum(isinstance(fault, Silence) for fault in faults) > _RETRIED_SILENCES
                or asked_seconds > _MOST_RETRY_AFTER_SECONDS
            ):
                cause = f"{faults[-1]}, after {retried} retries"
                if asked_seconds > _MOST_RETRY_AFTER_SECONDS:
                    cause += f"; it asks to wait {asked_seconds:,.0f} s, and the limit is {_MOST_RETRY_AFTER_SECONDS} s"
                raise OSError(errno.EIO, cause, without_secrets(address)) from faults[-1]
            pause = min(_FIRST_PAUSE_SECONDS * 2**retried, timeout_seconds() / 2) * random.uniform(0.5, 1)
            if faults[-1].retry_after_seconds:  # the pause then only spreads out the requests that wait alike
                pause = min(pause, random.uniform(0, faults[-1].retry_after_seconds))
            time.sleep(faults[-1].retry_after_seconds + pause)

    request = functools.partial(guarded, address, keep_trying)
    return request() if _sign_of_life.get() is None else result_of(in_background(request))


@contextmanager
def guarded_by(guard: Guard | None) -> Iterator[None]:
    """Have `guard` make this thread's requests, also those in the background. It gets each address and request."""
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def guarded(address: str, request: Callable[[], Result]) -> Result:
    """Make a request, through the guard if there is one. Only jobs have one, which waits out outages."""
    guard = _guard.get()
    return request() if guard is None else guard(address, request)


@contextmanager
def showing_life(tick: Callable[[], None]) -> Iterator[None]:
    """Call `tick` now and then while this thread waits for the network, lest a watchdog take it for stuck."""
    token = _sign_of_life.set(tick)
    try:
        yield
    finally:
        _sign_of_life.reset(token)


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Start some work on a thread that does not keep the process from ending."""
    future: Future[Result] = Future()

    def run(guard: Guard | None) -> None:
        _guard.set(guard)
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, args=(_guard.get(),), daemon=True).start()
    return future


def result_of(future: Future[Result]) -> Result:
    """Wait for work that is on the network, giving signs of life meanwhile."""
    while (tick := _sign_of_life.get()) and not wait([future], _SIGN_OF_LIFE_SECONDS).done:
        tick()
    return future.result()


def in_parallel(request: Callable[[Item], Result], items: Iterable[Item], most: int = REQUESTS_AT_ONCE) -> list[Result]:
    """Make a request for each item, up to `most` at a time, and return the results in order."""
    return list(parallel_results(request, list(items), most))


def parallel_results(
    request: Callable[[Item], Result], items: list[Item], most: int = REQUESTS_AT_ONCE
) -> Iterator[Result]:
    """Yield the results of `in_parallel` one by one. The first error cancels the requests that have not begun."""
    if len(items) < 2:
        yield from map(request, items)
        return
    pool = ThreadPoolExecutor(most, initializer=_guard.set, initargs=(_guard.get(),))
    is_interrupted = False
    try:
        yield from map(result_of, [pool.submit(request, item) for item in items])
    except KeyboardInterrupt:
        is_interrupted = True  # the requests that have begun may be waiting out an outage
        raise
    finally:
        pool.shutdown(wait=not is_interrupted, cancel_futures=True)
