"""A local worker's process. It talks to the driver over its standard input and output."""

import faulthandler
import os
import pickle
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import replace

from framebank.errors import FramebankError
from framebank.jobs.runners import hardware
from framebank.pipeline.worker.messages import CheckingNvdec, Event, Fatal, Heartbeat, Order, Seated, Slot
from framebank.spelling import set_spelling

_ORPHAN_GRACE_SECONDS = 60


def main() -> None:
    """Run a worker until it is told to stop, or until the driver is gone."""
    # Ctrl-C and a scheduler's notice reach the whole group. The driver answers them, and says when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Anything that a library prints must not get among the messages, so standard output becomes standard error.
    inbox, outbox = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    setup, slot = pickle.load(inbox)
    set_spelling(setup.spelling)
    lock = threading.Lock()

    def emit(event: Event) -> None:
        if isinstance(event, Heartbeat | CheckingNvdec):
            # Ends this process if a decoder freezes the interpreter and no driver is left to kill it.
            faulthandler.dump_traceback_later(10 * setup.stall_seconds + _ORPHAN_GRACE_SECONDS, exit=True)
        with lock, suppress(BrokenPipeError):
            pickle.dump(event, outbox)
            outbox.flush()

    if slot.device.startswith("cuda"):
        emit(Seated(_gpu_name(slot)))
        try:
            order = pickle.load(inbox)
        except EOFError:
            return
        if order is Order.STOP:
            return
        if order is Order.BEGIN_WITHOUT_NVDEC:
            setup = replace(setup, decoder="pyav-cpu")
    slot = hardware.with_spare_memory(slot, setup.steps)

    from framebank.pipeline.worker.worker import Worker

    try:
        worker = Worker(setup, slot, emit)
    except FramebankError as error:
        emit(Fatal(error))
        return

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                worker.receive(pickle.load(inbox))
        worker.receive(Order.STOP)

    threading.Thread(target=listen, daemon=True).start()
    worker.stopped.wait()


def _gpu_name(slot: Slot) -> str:
    """Name a slot's GPU as its machine numbers it. Ray makes each worker's GPU its `cuda:0`."""
    number = int(slot.device.partition(":")[2] or 0)
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    return f"GPU {visible[number] if number < len(visible) else number} of {socket.gethostname()}"


if __name__ == "__main__":
    main()
    # Lanes may be inside a decoder, where a normal exit would wait for them or crash.
    os._exit(0)
