"""The checkup: look at the machine, run a trial extraction on it, and check the rows."""

import logging
import tempfile
from pathlib import Path

from framebank.errors import FramebankError
from framebank.extractors import registry
from framebank.extractors.ocr.files import model_files
from framebank.extractors.weights.finding import is_cached
from framebank.jobs.doctor import probes, samples
from framebank.jobs.doctor.findings import Checkup, Finding
from framebank.jobs.runners.job import Job
from framebank.jobs.runners.options import RunOptions
from framebank.jobs.runners.report import Report
from framebank.options.definition import takes
from framebank.options.extracting import DoctorOptions
from framebank.pipeline.planning.feature_choosing import FeatureOptions, choose_embeddings
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.store.store import Store
from framebank.spelling import option
from framebank.system import nvidia
from framebank.system.devices import local_devices
from framebank.system.resources import usable_cores, usable_memory

log = logging.getLogger("framebank")

VIDEOS_PER_CORE = 3
"""The trial grows with the machine, so that it takes about ten seconds on any."""
_VIDEOS_PER_GPU = 40
# A worker with CLIP ViT-B/32 takes up to this much, and a CPU is fastest with a worker on each core.
_BYTES_PER_CORE = 2 << 30


@takes(DoctorOptions)
def doctor(options: DoctorOptions) -> Checkup:
    """Check in about a minute that this machine extracts right rows, and measure how fast.

    It reads no file of the user's and contacts nothing. A check that fails is a finding, and raises nothing.
    `FramebankError` means that the device cannot be used at all. docs/cluster.md explains the checks.
    """
    device = options.device
    devices = local_devices(device)
    findings = [_driver(device), _machine(devices)]
    with tempfile.TemporaryDirectory(prefix="framebank-") as scratch:
        log.info("making a test video")
        video, store = Path(scratch, "video.mp4"), Path(scratch, "store")
        samples.write_video(video)
        model, weights_finding = _model(Path(scratch, "random.safetensors"))
        findings.append(weights_finding)

        log.info("extracting from copies of it on %s", ", ".join(devices))
        try:
            report = _trial(video, store, model, device, devices)
            nvdec, speed = nvdec_finding(report, devices), _speed(report, devices)
        except FramebankError as error:
            nvdec = Finding("nvdec", "skipped", "the trial extraction did not finish")
            speed = Finding("speed", "failed", f"the trial extraction ended: {error}", _reinstall_advice())

        log.info("checking the rows, and FAISS")
        cpu_kernel, precision, rows = probes.run_apart(
            probes.model_probe,
            ["cpu kernel", "precision", "rows"],
            _reinstall_advice(),
            model=model,
            device=devices[0],
            video=str(video),
            store=str(store) if speed.status == "ok" else "",
        )
    (faiss,) = probes.run_apart(probes.faiss_probe, ["faiss"], probes.faiss_cure(devices[0]), device=devices[0])
    return Checkup(devices, [*findings, cpu_kernel, nvdec, precision, rows, faiss, _screen(), speed])


def _driver(device: str) -> Finding:
    if device in ("cpu", "mps"):
        return Finding("driver", "skipped", f"the device is {device}")
    gpus = nvidia.survey()
    if gpus.problem:
        return Finding("driver", "warning" if gpus.names else "failed", *gpus.problem)
    if not gpus.names:
        cure = "If there is an NVIDIA GPU: install its driver, or ask for it with `--gpus` in Docker or SLURM."
        return Finding("driver", "skipped", gpus.summary, cure)
    return Finding("driver", "ok", f"{', '.join(gpus.names.values())}; {gpus.summary}")


def _machine(devices: list[str]) -> Finding:
    cores, free_bytes = usable_cores(), usable_memory()
    wanted_bytes = _BYTES_PER_CORE * (cores if devices == ["cpu"] else len(devices))
    cure = None
    if free_bytes < wanted_bytes:
        cure = f"It is fastest with {wanted_bytes >> 30} GiB: close other programs, or raise the job's memory limit."
    detail = f"{cores} cores and {free_bytes / 2**30:.1f} GiB of memory are usable"
    return Finding("machine", "warning" if cure else "ok", detail, cure, {"cores": cores, "memory_bytes": free_bytes})


def _screen() -> Finding:
    try:
        model_files()
    except FramebankError:
        detail = f"the extra for {option('text', 'screen')} is not installed"
        return Finding("screen", "skipped", detail, "To read text on screen: pip install 'framebank[screen]'")
    return Finding("screen", "ok", f"the extra for {option('text', 'screen')} is installed")


def _model(random_weights: Path) -> tuple[str, Finding]:
    """Return the model to try, with random weights at this path if the published ones are not cached."""
    name = registry.DEFAULT_MODEL
    if is_cached(registry.registered()[name]):
        return name, Finding("weights", "ok", f"{name} is cached")
    samples.write_random_weights(random_weights)
    cure = f"The first `extract` fetches them. For nodes without a network, run `framebank models pull {name}`."
    detail = f"{name} is not cached, so these checks use random weights"
    return f"{name}={random_weights}", Finding("weights", "warning", detail, cure)


def _trial(video: Path, store: Path, model: str, device: str, devices: list[str]) -> Report:
    """Extract from enough copies of the video to keep the machine busy, or raise FramebankError."""
    gpu_count = sum(name.startswith("cuda") for name in devices)
    folder = video.with_name("videos")
    folder.mkdir()
    for number in range(VIDEOS_PER_CORE * usable_cores() + _VIDEOS_PER_GPU * gpu_count):
        (folder / f"{number}.mp4").hardlink_to(video)
    # Not `extract`, which goes on to prepare text search. The random weights have no text side.
    opened = Store(store, create=True)
    steps = choose_embeddings(opened, [registry.ModelChoice.parse(model)], FeatureOptions())
    report = Job(opened, Sources(folder), steps, RunOptions(device)).run()
    if report.failures:
        raise FramebankError(f"{report.failed} of its videos failed: {report.failures[0]['error']}")
    return report


def nvdec_finding(report: Report, devices: list[str]) -> Finding:
    """Say whether the trial decoded on the GPU, and if it did not, why."""
    if not devices[0].startswith("cuda"):
        return Finding("nvdec", "skipped", "no GPU is in use")
    on_gpu = report.pictures.get("gpu", 0)
    detail = f"{on_gpu:,} of {sum(report.pictures.values()):,} pictures were decoded on the GPU"
    if on_gpu and not report.cpu_fallbacks:
        return Finding("nvdec", "ok", detail)
    problem = nvidia.video_library_problem()
    cure = str(problem or "Update the driver and PyAV. Until then the CPU decodes, so give the job more cores.")
    cause = ", ".join(report.cpu_fallbacks) or f"it decodes with {report.workers[0]['decoder']}"
    return Finding("nvdec", "warning", f"{detail}; {cause}", cure)


def _speed(report: Report, devices: list[str]) -> Finding:
    rate, limit = report.rows / report.working_seconds, str(report.limit)
    detail = f"{rate:,.1f} rows a second from {samples.HEIGHT}p H.264 at {option('fps')} 1, limited by {limit}"
    faster = "More GPUs." if limit == "model" and devices != ["cpu"] else _speed_advice(limit)
    return Finding("speed", "ok", detail, faster, {"rows_per_second": rate, "limit": limit, "rows": report.rows})


def _reinstall_advice() -> str:
    return f"Install framebank into a new virtual environment. If only the GPU fails, pass {option('device', 'cpu')}."


def _speed_advice(limiting_stage: str) -> str:
    return {
        "decode": f"More cores, or {option('keyframes')}. More models in the same pass cost little.",
        "model": f"More cores or a GPU; on CPUs, {option('precision', 'int8')}, whose rows are another feature.",
        "storage": "Faster storage for the videos and the store. This trial used the temporary folder.",
    }[limiting_stage]
