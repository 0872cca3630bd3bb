"""Cutting a command short at each of its writes and deletions."""

import itertools
import shutil
from unittest import mock

from framebank.pipeline.store.backends.paths import LocalPath


class Killed(BaseException):
    pass


def killed_at_each_write(command, store="store"):
    """Yield copies of the store, in which `command` was killed before its first write, its second, and so on."""
    for allowed in itertools.count():
        copy, done = shutil.copytree(store, f"{store}{allowed}"), itertools.count()

        def guarded(change, allowed=allowed, done=done):
            def call(*arguments):
                if next(done) >= allowed:
                    raise Killed
                change(*arguments)

            return call

        try:
            with mock.patch.multiple(LocalPath, publish=guarded(LocalPath.publish), delete=guarded(LocalPath.delete)):
                command(copy)
        except Killed:
            yield copy
        else:
            assert allowed > 3
            return
