"""Waiting for a job's store or sources while they are away, so that an outage costs only time.

A failed read does not say whether one file is bad or all are away. So files that were there earlier in the job, the
*witnesses*, are asked, and the job waits only if none answers. Each bucket has its own witnesses. All web servers share
theirs, as do all disks, so one that is lost among others fails just its videos. A place that was never reached has
none, so a wrong address fails with no wait.
"""

import datetime
import errno
import os
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field

from framebank.errors import FramebankError, StillAway, causes_of
from framebank.pipeline.remote import objects, web
from framebank.pipeline.remote.clients import BucketError, KeysRefused
from framebank.pipeline.remote.network import Result, Silence, Transient, Unreachable, in_background, timeout_seconds
from framebank.pipeline.remote.urls import is_bucket_url, is_web_url, without_secrets
from framebank.system.environment import setting

PAUSE_SECONDS = 5.0
"""The longest pause before a place that is away is tried again."""
_LIMIT_VARIABLE = "FRAMEBANK_OUTAGE_SECONDS"
_WITNESSES = 3
# A web server that has never answered gets no retries once this many of its URLs have used theirs up.
_URLS_TO_GIVE_UP = 32
_WEB, _DISKS = "web", "disks"


def outage_seconds() -> float:
    """Return for how long a job waits for its store or its sources."""
    return setting(_LIMIT_VARIABLE, 1800)


def may_pass(error: BaseException) -> bool:
    """Tell whether an error may come from an outage or from keys that expired, and not from one file."""
    return any(isinstance(cause, Transient | BucketError) for cause in causes_of(error))


@dataclass
class _Witnesses:
    """The files that were there earlier: the latest ones, and the first of some hosts or folders."""

    latest: deque[str] = field(default_factory=lambda: deque(maxlen=_WITNESSES))
    earliest: dict[str, str] = field(default_factory=dict)
    unread: deque[str] = field(default_factory=lambda: deque(maxlen=_WITNESSES))
    """The latest objects that are known only from a listing. They serve until one has been read."""
    outages: int = 0
    """How many outages of theirs have ended."""
    asking: threading.Lock = field(default_factory=threading.Lock)


class Patience:
    """One process's waiting. `notify` gets a place with its fault when a wait begins, and with None when it ends.

    An address is a file's absolute path or its URL, which may hold secrets.
    """

    def __init__(self, store: str, seconds: float, notify: Callable[[str, str | None], None]) -> None:
        self._store = store
        self._seconds = seconds
        self._notify = notify
        self._witnesses: dict[str, _Witnesses] = {}
        self._known_hosts: set[str] = set()
        self._unreached_urls = Counter[str]()
        self._away: set[str] = set()
        self._looks: dict[str, Future[str | None]] = {}
        self._ended: StillAway | None = None
        self._lock = threading.Lock()

    def end(self) -> None:
        """Have every wait, now and later, raise `StillAway`."""
        self._ended = self._ended or StillAway("the job was stopped while it waited for its store or its sources")

    def note_listed(self, address: str) -> None:
        """Note a source that has been looked up. An object in a bucket's listing may still be unreadable."""
        self._note(address, is_witness=not is_bucket_url(address))

    def note_read(self, address: str) -> None:
        self._note(address, is_witness=True)

    def guard(self, address: str, request: Callable[[], Result]) -> Result:
        """Make a request to the store or for a source, and make it again after any outage. See `guarded_by`."""
        if f"{address}/".startswith(f"{self._store}/"):
            return self._in_bucket_store(request) if is_bucket_url(address) else self._in_disk_store(request)
        self._fail_if_mistyped(address)
        may_retry = self.retrying(address)
        while True:
            try:
                result = request()
            except (OSError, BucketError) as error:
                if isinstance(error.__cause__, Unreachable | Silence):
                    self._note_unreached(address, error.__cause__)
                if not may_retry(may_pass(error)):
                    raise
            else:
                self.note_read(address)
                return result

    def retrying(self, address: str) -> Callable[[bool], bool]:
        """Return a function to call after each failure with a source, with whether the error `may_pass`.

        It waits for as long as the sources are away, and tells whether to try again.
        """
        outages, has_spare_try = self._outages(address), True

        def may_retry(error_may_pass: bool) -> bool:
            nonlocal outages, has_spare_try
            # A disk that goes away in the middle of a file can cause any error.
            if not self._seconds or not (error_may_pass or _group_of(address) == _DISKS):
                return False
            self.outlast(address)
            earlier, outages = outages, self._outages(address)
            # An outage may also have ended just before the witnesses were asked.
            is_due = outages > earlier or (has_spare_try and error_may_pass and _place_of(address) in self._known_hosts)
            has_spare_try = outages > earlier
            return is_due

        return may_retry

    def outlast(self, address: str) -> bool:
        """Wait for as long as a source's witnesses are away. Return whether they were."""
        if not self._seconds or (witnesses := self._witnesses.get(_group_of(address))) is None:
            return False
        earlier = witnesses.outages
        with witnesses.asking:
            witnesses.outages += self._wait_while(_place_of(address), lambda: self._fault_of_all(address, witnesses))
            return witnesses.outages > earlier

    def _note_unreached(self, address: str, fault: Transient) -> None:
        """Raise `BucketError` if a bucket has never answered, since its other objects would fail in the same way."""
        place = _place_of(address)
        if is_web_url(address):
            self._unreached_urls[place] += 1
        elif place not in self._known_hosts:
            raise BucketError(f"{place}: {fault}; check its endpoint and the network") from fault

    def _fail_if_mistyped(self, address: str) -> None:
        """Raise OSError if the host seems not to exist. Retries for each of a manifest's URLs would take hours."""
        host = _place_of(address)
        if host not in self._known_hosts and self._unreached_urls[host] >= _URLS_TO_GIVE_UP:
            try:
                web.try_reading(address)
            except (Unreachable, Silence) as fault:
                raise OSError(errno.EIO, str(fault), without_secrets(address)) from fault
            except (Transient, OSError):
                pass  # something is there after all

    def _note(self, address: str, is_witness: bool) -> None:
        if group := _group_of(address):
            with self._lock:
                witnesses = self._witnesses.get(group) or self._witnesses.setdefault(group, _Witnesses())
                if group != _DISKS:
                    self._known_hosts.add(_place_of(address))
                if is_witness:
                    witnesses.latest.appendleft(address)
                    if len(witnesses.earliest) < _WITNESSES:
                        witnesses.earliest.setdefault(_place_of(address), address)
                elif address not in witnesses.unread:
                    witnesses.unread.appendleft(address)

    def _outages(self, address: str) -> int:
        witnesses = self._witnesses.get(_group_of(address))
        return witnesses.outages if witnesses else 0

    def _fault_of_all(self, address: str, witnesses: _Witnesses) -> str | None:
        """Return what is wrong with the witnesses, or None if one of them answers."""
        with self._lock:
            addresses, unread = [*witnesses.latest, *witnesses.earliest.values()], [*witnesses.unread]
        if is_bucket_url(address):
            # Credentials need not allow a listing or an unread object, so there a mere denial shows nothing.
            if not addresses and len(unread) < _WITNESSES:
                return _fault_of_request(objects.try_listing, address, KeysRefused)
            refusal = BucketError if addresses else KeysRefused
            faults = (_fault_of_request(objects.try_reading, u, refusal) for u in dict.fromkeys(addresses or unread))
        elif is_web_url(address):
            if list(witnesses.latest) == [address]:
                return None  # a job's only URL may simply be a bad one
            faults = (_fault_of_request(web.try_reading, url) for url in dict.fromkeys(addresses))
        else:
            faults = (self._fault_of_disk(folder) for folder in dict.fromkeys(map(_place_of, [address, *addresses])))
        first = next(faults)
        return first if first and all(faults) else None

    def _fault_of_disk(self, folder: str) -> str | None:
        """Look at a folder on another thread, since a call to an NFS server that is down returns only once it is up."""
        look = self._looks.pop(folder, None) or in_background(lambda: _fault_of_folder(folder))
        if wait([look], timeout_seconds()).done:
            return look.result()
        self._looks[folder] = look
        return "its disk does not answer"

    def _in_bucket_store(self, request: Callable[[], Result]) -> Result:
        """The store was listed when it was opened, so a denial of just this request is no outage."""
        if self._ended and self._store in self._away:
            raise self._ended  # retries would only hold up the job's end
        has_spare_try = True
        with self._waiting(self._store) as pause:
            while True:
                try:
                    return request()
                except (OSError, BucketError) as error:
                    if not (self._seconds and may_pass(error)):
                        raise
                    if isinstance(error, OSError):
                        pause(str(error.__cause__))
                    elif fault := _fault_of_request(objects.try_listing, self._store):
                        pause(fault)
                        has_spare_try = True
                    elif has_spare_try:  # the keys may just have been renewed
                        has_spare_try = False
                    else:
                        raise

    def _in_disk_store(self, request: Callable[[], Result]) -> Result:
        def was_away() -> bool:
            return bool(self._seconds) and self._wait_while(self._store, lambda: self._fault_of_disk(self._store))

        # Without its disk, a write would make the store's folders anew below the bare mount point.
        was_away()
        while True:
            try:
                return request()
            except FramebankError:
                if not was_away():
                    raise

    def _wait_while(self, place: str, fault_now: Callable[[], str | None]) -> bool:
        """Wait for as long as a place has a fault. Return whether it had one."""
        was_away = False
        with self._waiting(place) as pause:
            while fault := fault_now():
                was_away = True
                pause(fault)
        return was_away

    @contextmanager
    def _waiting(self, place: str) -> Iterator[Callable[[str], None]]:
        """Yield a function that pauses over a fault, and that raises `StillAway` once the time is up."""
        began: float | None = None

        def pause(fault: str) -> None:
            nonlocal began
            if began is not None and time.monotonic() - began >= self._seconds:
                self._ended = self._ended or StillAway(
                    f"{place}: {fault}, for {datetime.timedelta(seconds=round(self._seconds))} ({_LIMIT_VARIABLE}). "
                    "What is stored is kept; run the job again to go on"
                )
            if self._ended:
                raise self._ended
            if began is None:
                began = time.monotonic()
                self._away.add(place)
                self._notify(place, fault)
            time.sleep(PAUSE_SECONDS * random.uniform(0.5, 1))

        try:
            yield pause
            self._away.discard(place)
        finally:
            if began is not None and not self._ended:
                self._notify(place, None)


def _group_of(address: str) -> str:
    """Name the sources that share witnesses with this one. Those of another package's kind have none."""
    if is_bucket_url(address):
        return _place_of(address)
    return _WEB if is_web_url(address) else _DISKS if address.startswith("/") else ""


def _place_of(address: str) -> str:
    """Return a file's folder, or a URL's bucket or host."""
    if address.startswith("/"):
        return os.path.dirname(address)
    return "/".join(without_secrets(address).partition("?")[0].split("/")[:3])


def _fault_of_request(
    request: Callable[[str], None], address: str, refusal: type[BucketError] = BucketError
) -> str | None:
    """Ask twice, since a single connection can break for no lasting reason."""
    for _ in range(2):
        try:
            request(address)
        except (Transient, refusal) as error:
            fault = str(error).removeprefix(f"{address}: ").removeprefix(f"{_place_of(address)}: ")
            if isinstance(error, Silence):
                break
        except (OSError, BucketError):
            return None  # an answer, even if it is that the file is gone
        else:
            return None
    return fault


def _fault_of_folder(folder: str) -> str | None:
    try:
        os.statvfs(folder)  # which, unlike a listing, NFS never answers from its cache
        with os.scandir(folder) as entries:
            return None if next(entries, None) else "it has become empty, as if its disk were not mounted"
    except PermissionError:
        return None
    except OSError as error:
        return error.strerror
