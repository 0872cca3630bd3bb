"""The captioning job, which makes pre-training data from unlabelled videos."""

import json
import logging
from pathlib import Path
from typing import Any

from framebank.errors import FramebankError
from framebank.extractors.registry import ModelChoice
from framebank.jobs.runners.job import Job
from framebank.jobs.runners.options import RunOptions
from framebank.options.definition import takes
from framebank.options.extracting import CaptionOptions
from framebank.pipeline.outputs import OutputKind, check_output, write_output
from framebank.pipeline.shots.tables import StoredShots
from framebank.pipeline.sources.stored import StoredSources
from framebank.pipeline.steps.captioning import Captioning
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store

log = logging.getLogger("framebank")

_LINE_START = b'{"id": '


class Captioned(tuple[int, list[str]]):
    """How many captions were added to the file, and an error for each video that could not be captioned."""

    content: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON. `added` has the videos or shots that the file has gained."""
        return self.content


@takes(CaptionOptions)
def caption(options: CaptionOptions) -> Captioned:
    """Add a caption of the middle frame of each stored video or shot that `out` lacks, as JSON Lines.

    Return how many were added, and an error for each video that could not be captioned.
    """
    path, choice = Path(options.out), ModelChoice.parse(options.model)
    Captioning.check(choice)
    check_output(options.out, OutputKind("a file of captions", _is_output, (".jsonl",)), inputs=[options.ids])
    run_options = RunOptions.of(options)
    opened = Store(options.store)
    features = [feature for feature in opened.features if len(feature) and not feature.spec.imported]
    if not features:
        raise FramebankError(f"{options.store}: holds no extracted videos")
    # The feature with shots, or else with the most videos, says what there is to caption.
    feature = max(features, key=lambda feature: (feature.spec.shots, len(feature)))
    _, listed = _read_output(path)
    videos = {
        unit: video
        for block in feature.blocks(selected_ids(opened, options.ids, options.where, [feature], may_be_empty=True))
        for unit, video in zip(block.ids, block.videos, strict=True)
        if unit not in listed
    }

    step = Captioning.of(choice, per_shot=feature.spec.shots)
    results = opened if opened.path.is_writable() else Store(path.with_suffix(".store"), create=True)
    sources = StoredSources(feature, videos.values())
    report = Job(results, sources, [step], run_options, {step.spec: StoredShots(feature)}).run()
    added, empty = _add_to_output(path, results[report.features[0]], set(videos), choice.name)
    errors = [f"{failure['source']}: {failure['error']}" for failure in report.failures]
    failures, cause = list(report.failures), f"{choice.name} wrote an empty caption"
    for unit in empty:
        failures.append({"id": unit, "error": cause})
        errors.append(f"{unit}: {cause}")
        log.warning("failed: %s", errors[-1])
    outcome = Captioned((len(added), errors))
    run = report.run if results is opened else None
    outcome.content = {"run": run, "changed": report.changed or bool(added), "added": added, "failed": failures}
    return outcome


def _is_output(path: Path) -> bool:
    """Tell this command's captions from those that people wrote, which name no model."""
    lines = _complete_lines(path.read_bytes()).splitlines()
    return all(json.loads(line).keys() >= {"id", "caption", "written_by"} for line in lines if line.strip())


def _complete_lines(data: bytes) -> bytes:
    """Drop a last line of this command's that was cut short, and end any other with a line break."""
    last = data[data.rfind(b"\n") + 1 :]
    if _LINE_START.startswith(last[: len(_LINE_START)]):
        try:
            json.loads(last)
        except ValueError:
            return data.removesuffix(last)
    return data + b"\n"


def _read_output(path: Path) -> tuple[bytes, set[str]]:
    """Return the complete lines of an earlier output, and the ids in them."""
    data = _complete_lines(path.read_bytes() if path.exists() else b"")
    return data, {json.loads(line)["id"] for line in data.splitlines() if line.strip()}


def _add_to_output(path: Path, captions: Feature, wanted: set[str], model: str) -> tuple[list[str], list[str]]:
    """Add the wanted captions that the file lacks. Return their ids, and the ids of those that are empty.

    Jobs with a `part` share the file, and one can replace what another has just written. So each writes the captions
    of all parts, and writes again if more were committed meanwhile.
    """
    added: set[str] = set()
    while True:
        captions = captions.reopened()
        earlier, listed = _read_output(path)
        units = (unit for block in captions.blocks() for unit in block)
        texts = {unit: rows.records[0].text for unit, _, rows in units if unit in wanted and unit not in listed}
        new = {unit: text for unit, text in sorted(texts.items()) if text.strip()}
        lines = (json.dumps({"id": unit, "caption": text, "written_by": model}) + "\n" for unit, text in new.items())
        write_output(path, earlier + "".join(lines).encode())
        added |= new.keys()
        if captions.is_current():
            return sorted(added), sorted(texts.keys() - new.keys())
