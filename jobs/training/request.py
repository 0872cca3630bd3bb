"""What a user asked to train, in the form that the training of every kind of head takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from framebank.arguments import Where
from framebank.heads.folder import Card, RequiredFeature, load_weights
from framebank.heads.training.settings import Settings
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.selection import selected_with_shots
from framebank.pipeline.store.store import Store


@dataclass
class TrainingRequest:
    """The checked arguments of `train`, with the stores opened."""

    kind: str
    training: list[tuple[Store, Path]]
    """Each annotation file, with the store that holds its videos."""
    validation: list[tuple[Store, Path]]
    """If empty, some of the training videos are held out."""
    out: Path
    models: list[str]
    texts: list[str]
    ids: set[str] | None
    where: Where
    captions: str | None
    """If set, the training captions are this column of each store's metadata, and the paths only name the stores."""
    init: Card | None
    """The card of the head to fine-tune, if there is one."""
    init_folder: Path | None
    preset: str | None
    settings: dict[str, Any]
    device: torch.device

    def chosen_settings(self, settings_class: type[Settings]) -> Any:
        """Return the settings to train with. A fine-tuning starts from the settings of its initial head."""
        inherited = self.init.settings if self.init else {}
        return settings_class.chosen(inherited, self.preset, self.settings)

    def ids_in(self, store: Store, features: list[Feature]) -> set[str] | None:
        """Return the ids of a store that the training is narrowed to, or None for all."""
        return selected_with_shots(store, self.ids, self.where, features)

    def features_in(self, store: Store, required_features: list[RequiredFeature]) -> list[Feature]:
        """Return a store's features: by the user's names in the first store, and by their specs in the others."""
        is_first_store = store is self.training[0][0]
        if is_first_store and self.models:
            return [store.feature(name) for name in self.models]
        return [required.found_in(store, self.init_folder or self.out) for required in required_features]

    def prepare_model(self, model: torch.nn.Module) -> None:
        """Load the weights of the head to fine-tune, if there is one, and move the model to the device."""
        if self.init and self.init_folder:
            load_weights(self.init_folder, self.init, model)
        model.to(self.device)
