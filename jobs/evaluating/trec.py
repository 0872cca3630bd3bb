"""Measuring a TREC run against NIST's judgments."""

import logging
from pathlib import Path

from framebank.errors import FramebankError
from framebank.index.evaluation.infap import InferredAp
from framebank.options.definition import takes
from framebank.options.training import EvaluateTrecOptions
from framebank.pipeline.formats.trec import aligned, ranked, read_qrels, read_run
from framebank.results import TrecMeasures

log = logging.getLogger("framebank")


@takes(EvaluateTrecOptions)
def evaluate_trec(options: EvaluateTrecOptions) -> TrecMeasures:
    """Return the xinfAP of each topic that is in both files, and their mean."""
    qrels, run = options.qrels, options.run
    judgments, whole_run = read_qrels(Path(qrels)), read_run(Path(run))
    judged_run = aligned(whole_run, judgments)
    if not judged_run:
        raise FramebankError(
            f"{run} and {qrels} have no topic in common, such as {min(whole_run)} and {min(judgments)}"
        )
    if missing := judgments.keys() - judged_run.keys():
        log.warning("%s: lacks these topics, which are left out of the mean: %s", run, ", ".join(sorted(missing)))
    if unjudged := whole_run.keys() - aligned(judgments, whole_run).keys():
        log.warning("%s: has no judgments for these topics: %s", qrels, ", ".join(sorted(unjudged)))
    infap_by_topic = {topic: InferredAp(judgments[topic])(ranked(judged_run[topic])) for topic in sorted(judged_run)}
    return {"mean_infap": sum(infap_by_topic.values()) / len(infap_by_topic), "topics": infap_by_topic}
