"""Which command takes which options. The command line and job files both go by this table."""

import pkgutil

from framebank.options.definition import Options

_HOMES = {
    "extract": "extracting:ExtractOptions",
    "shots": "extracting:ShotsOptions",
    "caption": "extracting:CaptionOptions",
    "doctor": "extracting:DoctorOptions",
    "info": "stores:InspectOptions",
    "verify": "stores:InspectOptions",
    "list": "stores:ListOptions",
    "metadata": "stores:MetadataOptions",
    "remove": "stores:RemoveOptions",
    "relocate": "stores:RelocateOptions",
    "copy": "stores:CopyOptions",
    "compact": "stores:CompactOptions",
    "export": "exchange:ExportOptions",
    "transcript": "exchange:TranscriptOptions",
    "import": "exchange:ImportOptions",
    "search": "searching:SearchOptions",
    "locate": "searching:LocateOptions",
    "index": "searching:IndexingOptions",
    "embed": "searching:EmbedOptions",
    "duplicates": "searching:DuplicatesOptions",
    "serve": "searching:ServeOptions",
    "train": "training:TrainOptions",
    "eval retrieval": "training:EvaluateRetrievalOptions",
    "eval moments": "training:EvaluateMomentsOptions",
    "eval trec": "training:EvaluateTrecOptions",
    "rerank": "training:RerankOptions",
    "fuse": "training:FuseOptions",
}


def options_of(command: str) -> type[Options] | None:
    """Return the options of a command such as `eval trec`, if it has any. Only their module is imported."""
    return pkgutil.resolve_name(f"framebank.options.{_HOMES[command]}") if command in _HOMES else None
