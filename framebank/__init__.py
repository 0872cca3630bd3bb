"""Video feature extraction and text-to-video search. docs/python.md describes these names.

Each is imported when it is first used, so that `import framebank` costs nothing.
"""

from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "FramebankError": "errors",
    "Hit": "index.scoring.hits",
    "Report": "jobs.runners.report",
    "UsageError": "errors",
    "build_index": "jobs.indexing",
    "caption": "jobs.captioning",
    "compact": "pipeline.store.compaction",
    "create_app": "jobs.server.app",
    "doctor": "jobs.doctor.checkup",
    "duplicates": "jobs.duplicates",
    "edit_list": "index.moments.edit_lists",
    "embed": "index.search.embedding",
    "evaluate_moments": "index.evaluation.moments",
    "evaluate_retrieval": "jobs.evaluating",
    "evaluate_trec": "index.evaluation.infap",
    "export": "jobs.exporting",
    "extract": "jobs.extraction",
    "fuse": "index.fusion.runs",
    "import_features": "pipeline.exchange.importing",
    "info": "pipeline.store.inspection",
    "locate": "index.moments.locating",
    "models": "extractors.registry",
    "open": "jobs.handle",
    "pull": "extractors.registry",
    "remove": "pipeline.store.removal",
    "rerank": "index.fusion.runs",
    "run": "jobs.job_file",
    "search": "jobs.searching",
    "search_topics": "jobs.searching",
    "serve": "jobs.server.app",
    "shots": "jobs.shot_tables",
    "train": "jobs.training.job",
    "verify": "pipeline.store.inspection",
    "write_html": "jobs.server.sheet",
}
__all__ = [name for name in _HOMES if name != "open"]

if TYPE_CHECKING:
    from framebank.errors import FramebankError as FramebankError
    from framebank.errors import UsageError as UsageError
    from framebank.extractors.registry import models as models
    from framebank.extractors.registry import pull as pull
    from framebank.index.evaluation.infap import evaluate_trec as evaluate_trec
    from framebank.index.evaluation.moments import evaluate_moments as evaluate_moments
    from framebank.index.fusion.runs import fuse as fuse
    from framebank.index.fusion.runs import rerank as rerank
    from framebank.index.moments.edit_lists import edit_list as edit_list
    from framebank.index.moments.locating import locate as locate
    from framebank.index.scoring.hits import Hit as Hit
    from framebank.index.search.embedding import embed as embed
    from framebank.jobs.captioning import caption as caption
    from framebank.jobs.doctor.checkup import doctor as doctor
    from framebank.jobs.duplicates import duplicates as duplicates
    from framebank.jobs.evaluating import evaluate_retrieval as evaluate_retrieval
    from framebank.jobs.exporting import export as export
    from framebank.jobs.extraction import extract as extract
    from framebank.jobs.handle import open as open
    from framebank.jobs.indexing import build_index as build_index
    from framebank.jobs.job_file import run as run
    from framebank.jobs.runners.report import Report as Report
    from framebank.jobs.searching import search as search
    from framebank.jobs.searching import search_topics as search_topics
    from framebank.jobs.server.app import create_app as create_app
    from framebank.jobs.server.app import serve as serve
    from framebank.jobs.server.sheet import write_html as write_html
    from framebank.jobs.shot_tables import shots as shots
    from framebank.jobs.training.job import train as train
    from framebank.pipeline.exchange.importing import import_features as import_features
    from framebank.pipeline.store.compaction import compact as compact
    from framebank.pipeline.store.inspection import info as info
    from framebank.pipeline.store.inspection import verify as verify
    from framebank.pipeline.store.removal import remove as remove
else:
    # Hidden from type checkers, which then report a name that is misspelt.
    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'framebank' has no attribute {name!r}")
        import pkgutil

        from framebank.arguments import checked

        public = pkgutil.resolve_name(f"framebank.{_HOMES[name]}:{name}")
        if not isinstance(public, type):
            public = checked(public)
            public.__module__ = __name__  # where pickle looks for it
        return globals().setdefault(name, public)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
