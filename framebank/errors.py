"""The errors that framebank raises on purpose. This module imports nothing, so every folder may import it."""

SOME_FAILED = 3
"""The exit status of a job that finished, although some of its inputs failed."""


class FramebankError(Exception):
    """The job could not run. The message names the file and the cause."""


class UsageError(FramebankError):
    """The call itself is wrong."""


class DoesNotFit(FramebankError):
    """The models ran out of device memory. Fewer at a time may fit."""


class GpuFault(FramebankError):
    """A GPU has failed, and its process cannot use it again. In a job, that costs only the worker."""


class StillAway(FramebankError):
    """A job has given up waiting for its store or its sources."""


class VideoError(FramebankError):
    """One video cannot be used; the rest of the job goes on."""


def causes_of(error: BaseException | None) -> list[BaseException]:
    """Return an error, and those that it was raised from."""
    return [] if error is None else [error, *causes_of(error.__cause__)]


def cause_of(error: Exception) -> str:
    """Say in a user's words why a video could not be used."""
    if isinstance(error, VideoError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be read: {error.strerror}"
    return f"it cannot be decoded: {type(error).__name__}: {getattr(error, 'strerror', None) or error}"
