"""Video feature extraction and text-to-video search. docs/python.md describes these names.

Each is imported when it is first used, so that `import framebank` costs nothing.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "FramebankError": "extractors.errors",
    "Report": "jobs.report",
    "UsageError": "extractors.errors",
    "caption": "jobs.captioning",
    "pull": "extractors.registry",
    "compact": "pipeline.store.compaction",
    "evaluate_retrieval": "index.searching",
    "export": "pipeline.export",
    "extract": "jobs.extraction",
    "info": "pipeline.store.inspection",
    "models": "extractors.registry",
    "remove": "pipeline.store.compaction",
    "run": "jobs.job_file",
    "search": "index.searching",
    "verify": "pipeline.store.inspection",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from framebank.extractors.errors import FramebankError as FramebankError
    from framebank.extractors.errors import UsageError as UsageError
    from framebank.extractors.registry import models as models
    from framebank.extractors.registry import pull as pull
    from framebank.index.searching import evaluate_retrieval as evaluate_retrieval
    from framebank.index.searching import search as search
    from framebank.jobs.captioning import caption as caption
    from framebank.jobs.extraction import extract as extract
    from framebank.jobs.job_file import run as run
    from framebank.jobs.report import Report as Report
    from framebank.pipeline.export import export as export
    from framebank.pipeline.store.compaction import compact as compact
    from framebank.pipeline.store.compaction import remove as remove
    from framebank.pipeline.store.inspection import info as info
    from framebank.pipeline.store.inspection import verify as verify


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'framebank' has no attribute {name!r}")
    return pkgutil.resolve_name(f"framebank.{_HOMES[name]}:{name}")
