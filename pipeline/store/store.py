"""A store: a folder or a bucket's prefix of features, and choosing among them."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from framebank.arguments import StrPath
from framebank.errors import FramebankError, UsageError
from framebank.extractors.registry import ModelChoice, resolve
from framebank.pipeline.store.backends.paths import StorePath, store_path
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import next_generation
from framebank.pipeline.store.format.listing import DERIVED, list_store, listed_shard_names, shard_names
from framebank.pipeline.store.format.shard import Shard
from framebank.pipeline.store.joint import JointFeature, constituent_names, joint_name
from framebank.pipeline.store.retired import RETIRED, free_name, retired_names, retired_spec
from framebank.pipeline.store.spec import COLUMNS, EMBEDDING, REMOVALS, FeatureSpec
from framebank.spelling import option

_LABEL = "feature.json"
RUNS = "runs"


@dataclass(frozen=True)
class Label:
    """The content of a feature's `feature.json`. It can be made again, since each shard carries the spec too."""

    spec: FeatureSpec
    hints: dict[str, str] = field(default_factory=dict)
    """Where the `weights` and the `shots` were last found."""

    def to_bytes(self) -> bytes:
        return json.dumps({"spec": self.spec.to_dict(), "hints": self.hints}, indent=2).encode()


class Store:
    """A snapshot of a store. Each feature is loaded when it is first used, and `refresh` takes in what is new."""

    all_labels: dict[str, Label]
    """By folder name, for every step."""
    labels: dict[str, Label]
    """Those of embeddings, which are what commands mean by features."""
    retired: set[str]
    """The names of the features that were removed as a whole."""

    def __init__(
        self,
        path: StrPath | StorePath,
        create: bool = False,
        *,
        as_listed: bool = False,
        uses_header_cache: bool = True,
    ) -> None:
        """With `as_listed`, the store lies inside an open one, whose listing is used for both.

        Unless `uses_header_cache`, every shard's header is read from the shard, and no header cache is used or written.
        """
        self._uses_header_cache = uses_header_cache
        self.path = store_path(path)
        if not as_listed:
            list_store(self.path, _is_store_folder)
        if not self.path.as_listed().is_dir():
            if self.path.as_listed().exists():
                raise FramebankError(f"{path}: is a file, and a store is a folder")
            if not create:
                raise FramebankError(f"{path}: no such store")
        self._features: dict[str, Feature] = {}
        self._joints: dict[str, Feature] = {}
        self._published_digests: dict[str, str] = {}
        self._once_listed: set[str] = set()
        self._take_in_listing()
        if not (create or self.all_labels) and set(self._visible_names()) - {RUNS, DERIVED, RETIRED, *self.retired}:
            raise FramebankError(f"{path}: is not a store")

    def refresh(self) -> None:
        """Take in what has been written since the store was opened."""
        list_store(self.path, _is_store_folder)
        self._take_in_listing()

    def _take_in_listing(self) -> None:
        visible = self._visible_names()
        self.retired = retired_names(self.path.as_listed()) if RETIRED in visible else set()
        names = [name for name in visible if "@" in name[1:] and name not in self.retired]
        labels = self.path.each(lambda name: read_label(self.path / name, as_listed=True), names)
        self._set_labels({name: label for name, label in zip(names, labels, strict=True) if label})
        self._features = {
            name: feature.as_listed()
            for name, feature in self._features.items()
            if name in self.all_labels and self.all_labels[name].spec == feature.spec
        }

    def __getitem__(self, name: str) -> Feature:
        """Return the feature with exactly this name, which may be one that `joined` has given."""
        if name not in self.all_labels and len(names := constituent_names(name)) > 1:
            constituents = [self[stored] for stored in names]
            if name not in self._joints or self._joints[name].constituents != constituents:
                self._joints[name] = JointFeature(constituents)
            return self._joints[name]
        if name not in self._features:
            self._refuse_retired(name)
            folder, spec = self.path / name, self.all_labels[name].spec
            self._features[name] = Feature(
                folder, spec, names=listed_shard_names(folder), uses_header_cache=self._uses_header_cache
            )
        return self._features[name]

    @property
    def features(self) -> list[Feature]:
        """The embeddings."""
        return [self[name] for name in self.labels]

    @property
    def content_features(self) -> list[Feature]:
        """The embeddings and the words. A video that none of them has is no part of the collection."""
        return [self[name] for name, label in self.all_labels.items() if label.spec.is_content]

    @property
    def searchable(self) -> list[Feature]:
        """The embeddings that have rows, `joined`."""
        return self.joined(feature for feature in self.features if len(feature))

    @property
    def all_features(self) -> list[Feature]:
        """Every folder: the rows of all steps, the columns and the removals."""
        return [self[name] for name in self.all_labels]

    def video_features(self) -> Iterator[Feature]:
        """Open the rows of every step, as they are asked for: embeddings before other steps, extracted ones first."""
        specs = {name: label.spec for name, label in self.all_labels.items() if label.spec not in (COLUMNS, REMOVALS)}
        order = sorted(specs, key=lambda name: (specs[name].step != EMBEDDING, specs[name].imported, name))
        return (self[name] for name in order)

    def with_spec(self, spec: FeatureSpec) -> Feature:
        """Return the feature with this spec, or an empty one, without claiming a folder."""
        name = next((name for name, label in self.all_labels.items() if label.spec == spec), None)
        # Under the plain name there could be other weights' rows.
        return self[name] if name else Feature(self.path / f".{spec.name}", spec, names=set())

    @property
    def extracted_features(self) -> list[Feature]:
        """The rows of every step that were made from files, and not imported."""
        return [self[name] for name, label in self.all_labels.items() if not label.spec.imported]

    def has_video(self, video: str) -> bool:
        """Tell whether this video has rows of any embedding, or of words."""
        return any(video in feature for feature in self.content_features)

    def names_for(self, model: str | None) -> list[str]:
        """Return the names of the features that a feature's or a model's name stands for, without opening any."""
        name = ModelChoice.parse(model).name if model else None
        if name in self.all_labels:
            return [name]
        if name and set(constituent_names(name)) <= self.labels.keys():
            return constituent_names(name)
        return [n for n, label in self.labels.items() if name in (None, label.spec.model, n.partition("@")[0])]

    def feature(
        self, model: str | None = None, fits: Callable[[FeatureSpec], bool] | None = None, may_be_empty: bool = False
    ) -> Feature:
        """Return the stored feature with this name, or of this model. With no name, the only one that `fits`."""
        if may_be_empty and len(names := self.names_for(model)) == 1:
            return self[names[0]]
        return self._chosen(model, fits, list)

    def records_named(self, name: str | None) -> Feature | None:
        """Return the folder of records with exactly this name, which `feature` and `searched` would refuse."""
        return self[name] if name in self.all_labels and self.all_labels[name].spec.has_records else None

    def of_kind(self, kind: str | None) -> list[Feature]:
        """Return the folders of a kind of words."""
        return [
            self[name] for name, label in self.all_labels.items() if label.spec.has_words and label.spec.step == kind
        ]

    def searched(self, model: str | None = None, fits: Callable[[FeatureSpec], bool] | None = None) -> Feature:
        """Return the feature to search, chosen like `feature`'s, but with features that are `joined` counted as one."""
        return self._chosen(model, fits, self.joined)

    def joined(self, features: Iterable[Feature]) -> list[Feature]:
        """Make one of those features that have the same model and weights, and all or none of which have shots."""
        features_by_model = defaultdict(list)
        for feature in features:
            spec = feature.spec
            features_by_model[feature.name.partition("@")[0], spec.model, feature.dim, spec.shots].append(feature)
        groups: list[list[str]] = []
        for same_model in features_by_model.values():
            # Imported rows that name no weights get the text side of the published ones, and so join that group.
            is_mixed = len({bool(feature.spec.weights) for feature in same_model}) > 1
            unnamed = self._published_digest(same_model[0].spec.model) if is_mixed else ""
            names_by_weights = defaultdict(list)
            # The largest comes first, since its index is the one worth sharing.
            for feature in sorted(same_model, key=len, reverse=True):
                names_by_weights[feature.spec.weights or unnamed].append(feature.name)
            groups += names_by_weights.values()
        return [self[joint_name(names)] for names in groups]

    def _published_digest(self, model: str) -> str:
        """Return the digest of the weights that a model's name alone stands for, or nothing if they cannot be had."""
        if model not in self._published_digests:
            try:
                self._published_digests[model] = resolve(model).digest
            except FramebankError:
                self._published_digests[model] = ""
        return self._published_digests[model]

    def _chosen(
        self,
        model: str | None,
        fits: Callable[[FeatureSpec], bool] | None,
        grouped: Callable[[list[Feature]], list[Feature]],
    ) -> Feature:
        name = ModelChoice.parse(model).name if model else None
        if name in self.all_labels:
            self.all_labels[name].spec.require_vectors()
            return self[name]
        named = self.names_for(model)
        filled = [self[n] for n in named if len(self[n])]
        fitting = grouped([feature for feature in filled if fits is None or fits(feature.spec)] or filled)
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            names = ", ".join(feature.name for feature in fitting)
            raise UsageError(f"{self.path}: several features fit; choose one with {option('model')}: {names}")
        # A step's folder can be chosen only by its full name.
        if name and not named and (known := [*self.labels, *(self._filled_steps() if "@" in name else ())]):
            raise UsageError(f"{self.path}: has no feature {name!r}; it has {', '.join(known)}")
        if not self.labels and (steps := self._filled_steps()):
            raise FramebankError(f"{self.path}: has no embeddings; its other steps are {', '.join(steps)}")
        raise FramebankError(f"{self.path}: holds no videos yet")

    def _filled_steps(self) -> list[str]:
        """Name the steps other than embedding that have rows. This opens features, so it is for rare messages."""
        return [feature.name for feature in self.video_features() if feature.name not in self.labels and len(feature)]

    def claim(self, label: Label) -> Feature:
        """Return the feature with this spec, made if it is new. If other weights have its name, append a digest."""
        spec = label.spec
        known_names = [name for name, known in self.all_labels.items() if known.spec == spec]
        for name in (*known_names, spec.name, spec.second_name):
            folder = self.path / name
            if name in self.retired:
                # A job that still runs may write there, so the name goes only to rows that are made the same way.
                if retired_spec(self.path, name) not in (spec, None):
                    continue
                if name in self._once_listed:
                    self._refuse_retired(name)
                free_name(self.path, name)
                self.retired.discard(name)
            known = read_label(folder) or _create(folder, label)
            if known and known.spec == spec:
                if known != label or not (folder / _LABEL).exists():
                    (folder / _LABEL).publish(label.to_bytes())
                self._set_labels(self.all_labels | {name: label})
                return self[name]
        raise FramebankError(f"{self.path / spec.name}: is in the way, and is not this feature")

    @property
    def highest_generation(self) -> int:
        return max((feature.highest_generation for feature in self.all_features), default=0)

    def new_generation(self) -> int:
        """Return a generation above all that this snapshot has."""
        return next_generation(self.highest_generation)

    def _refuse_retired(self, name: str) -> None:
        if name in self.retired:
            raise FramebankError(f"{self.path / name}: this feature has been removed meanwhile")

    def _set_labels(self, labels: dict[str, Label]) -> None:
        self._once_listed.update(labels)
        self.all_labels = labels
        self.labels = {name: label for name, label in labels.items() if label.spec.step == EMBEDDING}

    def _visible_names(self) -> list[str]:
        return sorted(name for name in self.path.as_listed().names() if not name.startswith("."))


def _is_store_folder(name: str) -> bool:
    return "@" in name[1:] or name in (RUNS, DERIVED, RETIRED)


def read_label(folder: StorePath, as_listed: bool = False) -> Label | None:
    """Read a feature's label, or else derive it from a shard. Return None if the folder has neither."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        values: dict[str, Any] = json.loads(((folder.as_listed() if as_listed else folder) / _LABEL).read_bytes())
        return Label(FeatureSpec.from_dict(values["spec"]), values["hints"])
    while folder.is_dir() and (names := shard_names(folder)):
        with suppress(FileNotFoundError):  # a compaction has replaced it since the listing
            return Label(Shard(folder / min(names)).spec)
    return None


def _create(folder: StorePath, label: Label) -> Label | None:
    """Make a feature's folder, and return the label of the writer that was first to do so."""
    if (folder / _LABEL).exists() and not read_label(folder):
        (folder / _LABEL).publish(label.to_bytes())  # the label is damaged, and there are no shards
    elif folder.is_dir() or not folder.exists():
        folder.publish_folder({_LABEL: label.to_bytes()})
    return read_label(folder)
