"""A step that gives its worker's process the stand-in for CUDA, and a self-check of NVDEC that crashes."""

import os
import signal
import threading

from brightness_step import Brightness


class MoodyNvdec(Brightness):
    def __reduce__(self):
        return _in_a_worker, ()


def _in_a_worker():
    from framebank.pipeline.decode.nvdec.decoder import Nvdec
    from tests.fake_cuda import FakeCuda, imitate_cuda_module

    imitate_cuda_module(setattr)
    mode, run = FakeCuda().__enter__(), threading.Thread.run
    threading.Thread.run = lambda thread: (mode.__enter__(), run(thread))
    Nvdec.self_check = lambda _: os.kill(os.getpid(), signal.SIGSEGV)
    return Brightness()
