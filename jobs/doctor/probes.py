"""The checks that run native code. Each runs in a separate process, since a bad driver or wheel can crash or hang."""

import dataclasses
import json
import os
import platform
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from subprocess import PIPE, TimeoutExpired

import numpy as np

from framebank.jobs.doctor import samples
from framebank.jobs.doctor.findings import Finding
from framebank.spelling import Spelling, current_spelling, option, set_spelling
from framebank.system.processes import cause_of_exit, start_python

Probe = Callable[..., Iterator[Finding]]

# What a row promises at the default precision, on every device and decoder.
_MIN_COSINE = 0.999
PATIENCE_SECONDS = 180
"""A probe that takes longer counts as hung."""


def run_apart(probe: Probe, checks: list[str], cure: str, **arguments: str) -> list[Finding]:
    """Run a probe in a new process. If that ends early, the first of `checks` that it did not report has failed."""
    with start_python(
        __name__, probe.__name__, json.dumps(arguments), json.dumps(vars(current_spelling())), stdout=PIPE, stderr=PIPE
    ) as process:
        try:
            output, errors = process.communicate(timeout=PATIENCE_SECONDS)
            last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"it crashed: {cause_of_exit(process.returncode)}" if process.returncode < 0 else last_words[:300]
        except TimeoutExpired as timeout:
            process.kill()
            output, cause = timeout.stdout or b"", f"it gave no answer in {PATIENCE_SECONDS} s"
    findings = [Finding(**json.loads(line)) for line in output.splitlines()]
    if unreported := checks[len(findings) :]:
        findings.append(Finding(unreported[0], "failed", cause, cure))
        findings += [Finding(check, "skipped", f"the {unreported[0]} check did not finish") for check in unreported[1:]]
    return findings


def model_probe(model: str, device: str, video: str, store: str) -> Iterator[Finding]:
    """Check the CPU kernel, the default precision, and the rows that were extracted from copies of `video`.

    The reference is FFmpeg's plain decoding, and the model in fp32 on the CPU.
    """
    import av
    import torch

    from framebank.extractors import registry
    from framebank.extractors.resize import resize
    from framebank.pipeline.store.store import Store

    def lowest_cosine(embeddings: torch.Tensor) -> float:
        cosines = torch.cosine_similarity(embeddings.cpu().double(), expected.double(), dim=-1)
        return float(cosines.nan_to_num(0).min())

    yield cpu_kernel_finding(device)

    checkpoint = registry.resolve(model)
    exact = registry.load(checkpoint, torch.device("cpu"), "fp32")
    with av.open(video) as container:
        first_group = zip(range(samples.GROUP_SECONDS * samples.FPS), container.decode(video=0), strict=False)
        middles = [frame.to_ndarray(format="rgb24") for n, frame in first_group if n % samples.FPS == samples.FPS // 2]
    pixels = torch.stack([resize(torch.from_numpy(rgb).permute(2, 0, 1), exact.preprocess) for rgb in middles])
    with torch.no_grad():
        expected = exact.encode(pixels)
    del exact

    default = registry.load(checkpoint, torch.device(device))
    with torch.no_grad():
        default.warm_up()
        cosine = lowest_cosine(default.encode(pixels.to(device)))
    is_precise = cosine >= _MIN_COSINE
    yield Finding(
        "precision",
        "ok" if is_precise else "failed",
        f"{default.precision} on {device}; lowest cosine to fp32 on the CPU {cosine:.5f}",
        None
        if is_precise
        else f"Extract with {option('precision', 'fp32')}, and with {option('redo')} for what this machine has stored.",
        {"precision": default.precision, "lowest_cosine": cosine},
    )

    if not store:
        yield Finding("rows", "skipped", "the trial extraction did not finish")
        return
    feature = Store(store).feature()
    rows = torch.from_numpy(np.concatenate([feature[name].features for name in feature.ids]))
    cosine = lowest_cosine(rows.view(-1, *expected.shape))
    cure = None
    if cosine < _MIN_COSINE:
        cure = (
            f"The pictures are wrong: extract with {option('decoder', 'decord' if device == 'cpu' else 'pyav-cpu')}."
            if is_precise
            else "Mend the precision first."
        )
    detail = f"{len(rows):,} stored; lowest cosine to plain decoding and fp32 {cosine:.5f}"
    yield Finding("rows", "failed" if cure else "ok", detail, cure, {"lowest_cosine": cosine})


def cpu_kernel_finding(device: str) -> Finding:
    """Say whether the CPU kernels are there. Their absence is a warning only where they would be used."""
    from framebank.extractors.convolution import layers
    from framebank.extractors.linear import int16

    if (instructions := int16.instruction_set()) and layers.kernel:
        return Finding("cpu kernel", "ok", f"int16 with {instructions}", figures={"instruction_set": instructions})
    reason = int16.missing_reason() or int16.NOT_BUILT
    if device != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
        return Finding("cpu kernel", "skipped", reason)
    cure = "With AVX2, install gcc and Python's headers, and then framebank with `--force-reinstall --no-deps`."
    return Finding("cpu kernel", "warning", reason, cure)


def faiss_cure(device: str) -> str:
    """Say how to install the one FAISS that suits the device."""
    if device.startswith("cuda"):
        return "In framebank's source folder, run `scripts/faiss-gpu.sh`."
    return "Run `pip uninstall -y faiss-cpu faiss-gpu && pip install faiss-cpu`."


def faiss_probe(device: str) -> Iterator[Finding]:
    """Check that a small index finds each of its vectors, on the GPU if there is one and FAISS can use it."""
    import faiss

    from framebank.index.ann.devices import gpu_count, to_gpu

    wants_gpu, number = device.startswith("cuda"), int(device.partition(":")[2] or 0)
    on_gpu = wants_gpu and number < gpu_count()
    vectors = np.random.default_rng(0).standard_normal((2000, 128), np.float32)
    index = faiss.index_factory(vectors.shape[1], "IVF8,SQ4", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors)
    index.add(vectors)
    index.nprobe = 8
    if on_gpu:
        index = to_gpu(index, number)
    best = index.search(vectors[:100], 1)[1][:, 0]

    detail = f"{faiss.__version__} on {device if on_gpu else 'the CPU'}"
    wheels = sorted(set(metadata.packages_distributions().get("faiss", ())))
    if (best != np.arange(len(best))).any():
        yield Finding("faiss", "failed", f"{detail} gives wrong neighbours", faiss_cure(device))
    elif len(wheels) > 1:
        yield Finding("faiss", "warning", f"{detail}; {' and '.join(wheels)} overwrite each other", faiss_cure(device))
    elif wants_gpu and not on_gpu:
        yield Finding("faiss", "warning", f"{detail}, so only large indexes are slower", faiss_cure(device))
    else:
        yield Finding("faiss", "ok", detail)


if __name__ == "__main__":
    set_spelling(Spelling(**json.loads(sys.argv[3])))
    # Anything that a library prints must not get among the findings, so standard output becomes standard error.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for result in globals()[sys.argv[1]](**json.loads(sys.argv[2])):
            print(json.dumps(dataclasses.asdict(result)), file=answers, flush=True)
