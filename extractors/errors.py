"""The errors that framebank raises on purpose. They live in the lowest layer so that all can use them."""


class FramebankError(Exception):
    """The job could not run. The message names the file and the cause."""


class UsageError(FramebankError):
    """The call itself is wrong."""


class DoesNotFit(FramebankError):
    """The models ran out of device memory. Fewer at a time may fit."""


class VideoError(FramebankError):
    """One video cannot be used; the rest of the job goes on."""
