"""Video feature extraction and text-to-video search. docs/python.md describes these names.

Each is imported when it is first used, so that `import framebank` costs nothing.
"""

from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "FramebankError": "errors",
    "Hit": "index.scoring.hits",
    "Passage": "index.scoring.hits",
    "Record": "pipeline.store.format.entries",
    "Report": "jobs.runners.report",
    "Scorer": "index.search.scorer",
    "UsageError": "errors",
    "build_index": "jobs.searching.build_index",
    "caption": "jobs.extracting.caption",
    "compact": "jobs.stores.compact",
    "copy": "jobs.stores.copy",
    "create_app": "jobs.server.app",
    "doctor": "jobs.doctor.checkup",
    "duplicates": "jobs.searching.duplicates",
    "edit_list": "jobs.hits.edit_lists",
    "embed": "jobs.searching.embed",
    "evaluate_moments": "jobs.evaluating.moments",
    "evaluate_retrieval": "jobs.evaluating.retrieval",
    "evaluate_trec": "jobs.evaluating.trec",
    "export": "jobs.exchange.export",
    "extract": "jobs.extracting.extract",
    "fuse": "jobs.evaluating.runs",
    "import_features": "jobs.exchange.import_features",
    "info": "jobs.stores.inspection",
    "list_videos": "jobs.stores.listing",
    "locate": "jobs.searching.locate",
    "models": "jobs.extracting.models",
    "open": "jobs.stores.open",
    "pull": "jobs.extracting.models",
    "relocate": "jobs.stores.relocate",
    "remove": "jobs.stores.remove",
    "rerank": "jobs.evaluating.runs",
    "run": "jobs.job_file",
    "search": "jobs.searching.search",
    "search_topics": "jobs.searching.search",
    "serve": "jobs.server.app",
    "set_metadata": "jobs.stores.metadata",
    "shots": "jobs.extracting.shots",
    "train": "jobs.training.train",
    "transcript": "jobs.exchange.transcript",
    "verify": "jobs.stores.inspection",
    "write_html": "jobs.server.sheet",
}
__all__ = [name for name in _HOMES if name != "open"]

if TYPE_CHECKING:
    from framebank.errors import FramebankError as FramebankError
    from framebank.errors import UsageError as UsageError
    from framebank.index.scoring.hits import Hit as Hit
    from framebank.index.scoring.hits import Passage as Passage
    from framebank.index.search.scorer import Scorer as Scorer
    from framebank.jobs.doctor.checkup import doctor as doctor
    from framebank.jobs.evaluating.moments import evaluate_moments as evaluate_moments
    from framebank.jobs.evaluating.retrieval import evaluate_retrieval as evaluate_retrieval
    from framebank.jobs.evaluating.runs import fuse as fuse
    from framebank.jobs.evaluating.runs import rerank as rerank
    from framebank.jobs.evaluating.trec import evaluate_trec as evaluate_trec
    from framebank.jobs.exchange.export import export as export
    from framebank.jobs.exchange.import_features import import_features as import_features
    from framebank.jobs.exchange.transcript import transcript as transcript
    from framebank.jobs.extracting.caption import caption as caption
    from framebank.jobs.extracting.extract import extract as extract
    from framebank.jobs.extracting.models import models as models
    from framebank.jobs.extracting.models import pull as pull
    from framebank.jobs.extracting.shots import shots as shots
    from framebank.jobs.hits.edit_lists import edit_list as edit_list
    from framebank.jobs.job_file import run as run
    from framebank.jobs.runners.report import Report as Report
    from framebank.jobs.searching.build_index import build_index as build_index
    from framebank.jobs.searching.duplicates import duplicates as duplicates
    from framebank.jobs.searching.embed import embed as embed
    from framebank.jobs.searching.locate import locate as locate
    from framebank.jobs.searching.search import search as search
    from framebank.jobs.searching.search import search_topics as search_topics
    from framebank.jobs.server.app import create_app as create_app
    from framebank.jobs.server.app import serve as serve
    from framebank.jobs.server.sheet import write_html as write_html
    from framebank.jobs.stores.compact import compact as compact
    from framebank.jobs.stores.copy import copy as copy
    from framebank.jobs.stores.inspection import info as info
    from framebank.jobs.stores.inspection import verify as verify
    from framebank.jobs.stores.listing import list_videos as list_videos
    from framebank.jobs.stores.metadata import set_metadata as set_metadata
    from framebank.jobs.stores.open import open as open
    from framebank.jobs.stores.relocate import relocate as relocate
    from framebank.jobs.stores.remove import remove as remove
    from framebank.jobs.training.train import train as train
    from framebank.pipeline.store.format.entries import Record as Record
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
