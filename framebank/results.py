"""The types of the dicts that public functions return. Each is what its command prints as JSON.

This module imports nothing of framebank, so every folder may import it.
"""

from typing import Any, NotRequired, TypedDict

Measures = dict[str, float]
"""Values by the measure's name."""


class ModelInfo(TypedDict):
    """A model that `models` lists."""

    name: str
    level: str
    dim: int | None
    text: bool
    size: int | None
    """In millions of parameters."""
    licence: str
    cached: bool


class FeatureInfo(TypedDict):
    """A feature of a store."""

    name: str
    dim: int
    videos: int
    rows: int
    hours: float
    unfinished: int
    shards: int
    shots: int
    """0 if it is not sampled per shot."""
    bytes: int
    """The size of its folder, however the call is narrowed."""
    derived_bytes: int
    """The size of its index and all else that can be made again. What features share counts for each."""
    spec: dict[str, Any]


class TranscriptLine(TypedDict):
    """A record of what is said or written in a video."""

    video: str
    kind: str
    start: float
    end: float
    text: str
    language: NotRequired[str]
    track: NotRequired[str]
    score: NotRequired[float]


class FailureInfo(TypedDict):
    """A file that could not be extracted, and the features that lack it."""

    source: str
    error: str
    id: str
    features: list[str]


class FailedVideo(TypedDict):
    """A stored video that a command could not do its work on."""

    id: str
    source: str
    error: str


class ColumnInfo(TypedDict):
    """A column, with the number of videos that have a cell in it, and of shots that have one of their own."""

    name: str
    videos: int
    shots: int


class StoreInfo(TypedDict):
    """What `info` returns. `steps` are the rows that are no embeddings."""

    videos: int
    """In any feature or step."""
    shots: int
    """In the feature or step that has the most."""
    removals: int
    """Those of videos and shots that stand."""
    bytes: int
    """The size of all features, columns and derived files, however the call is narrowed."""
    features: list[FeatureInfo]
    steps: list[FeatureInfo]
    columns: list[ColumnInfo]
    failed: list[FailureInfo]


class WordIndexReport(TypedDict):
    """The state of a store's word index."""

    records: int
    added_videos: int
    """A video counts once for each kind of text."""
    parts: int
    bytes: int


class IndexReport(TypedDict):
    """What `build_index` returns. For a store with only words, `name` is "words" and there are no `vectors`."""

    name: str
    over: str
    type: str
    vectors: int
    added_videos: int
    rebuilt: bool
    parts: int
    bytes: int
    efforts: dict[str, Measures]
    """By kind of query: the search parameters for `top` hits, their `recall`, and the share of `misplaced` hits."""
    seconds: float
    words: NotRequired[WordIndexReport]


class Duplicate(TypedDict):
    """Two videos that share a stretch. Times are in seconds, or None where imported rows did not say."""

    video: str
    start: float | None
    end: float | None
    other: str
    other_start: float | None
    other_end: float | None
    score: float
    """The mean cosine of the rows that line up."""


class FusionReport(TypedDict):
    """What `fuse` returns."""

    members: list[str]
    weights: list[float]
    words: NotRequired[float]
    """The weight of words, if the store has any or one was given."""
    infap: NotRequired[Measures]
    """Only where the weights were learned."""


class TrainingReport(TypedDict):
    """What `train` returns. Retrieval heads count `captions`, and moment heads `queries`."""

    videos: int
    missing_videos: int
    validation_videos: int
    captions: NotRequired[int]
    validation_captions: NotRequired[int]
    queries: NotRequired[int]
    repairs: NotRequired[dict[str, int]]
    epochs: int
    best_epoch: int
    validation: dict[str, Measures]
    """The measures of the `head`, and of each baseline."""
    importance: NotRequired[dict[str, Measures]]
    """How much LAFF relies on each feature."""
    seconds: float


class TrecMeasures(TypedDict):
    """What `evaluate_trec` returns."""

    mean_infap: float
    topics: Measures


RetrievalMeasures = TypedDict(
    "RetrievalMeasures",
    {"queries": int, "videos": int, "R@1": float, "R@5": float, "R@10": float, "MedR": int, "mAP": float},
)
"""What `evaluate_retrieval` returns. Recall is in percent."""

MomentMeasures = TypedDict(
    "MomentMeasures",
    {
        "queries": int,
        "videos": int,
        "R@1,IoU=0.1": float,
        "R@1,IoU=0.3": float,
        "R@1,IoU=0.5": float,
        "R@1,IoU=0.7": float,
        "R@5,IoU=0.1": float,
        "R@5,IoU=0.3": float,
        "R@5,IoU=0.5": float,
        "R@5,IoU=0.7": float,
        "mIoU": float,
        "repairs": dict[str, int],
    },
)
"""What `evaluate_moments` returns. The measures are in percent."""
