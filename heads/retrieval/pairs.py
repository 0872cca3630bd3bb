"""Captions with their videos' inputs, ready for batches. The shards are streamed once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from framebank.heads.datasets.captions import Caption
from framebank.heads.retrieval.inputs import FeatureInput
from framebank.heads.training.data import Arrays
from framebank.pipeline.queries.encoders import Encoder
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Rows

_TEXTS_AT_ONCE = 1 << 17
_CLIPS_AT_ONCE = 1024

Extent = tuple[float, float]
"""Where a clip starts and ends within its video or shot, as shares of the whole length."""
WHOLE: Extent = 0.0, 1.0


class CaptionSet(NamedTuple):
    """Captions, with the features of one store that hold their videos."""

    features: list[Feature]
    captions: list[Caption]
    """Each caption names a video or a shot that all the features have."""
    extents: list[Extent] | None = None
    """The extent that each caption describes. None means that all describe their whole video or shot."""

    @property
    def ids(self) -> list[str]:
        return sorted({caption.video for caption in self.captions})

    @property
    def folder(self) -> StorePath:
        """The first feature's folder, which tells this set's videos from another store's with the same ids."""
        return self.features[0].folder


def folder_order(folder: StorePath) -> list[str]:
    """Return a key that sorts folders by their components, as local paths sort."""
    return str(folder).split("/")


class Pairs:
    """Numbered captions and clips, with the embeddings that a head takes of each.

    A clip is what a caption describes: a video or a shot, or an extent of a long one.
    """

    def __init__(
        self,
        sets: Sequence[CaptionSet],
        inputs: list[FeatureInput],
        encoders: list[tuple[Encoder, int]],
        arrays: Arrays,
        device: torch.device,
    ) -> None:
        self._device = device
        # A video that two sets of one store describe is one video.
        caption_keys = [(caption_set.folder, caption.video) for caption_set in sets for caption in caption_set.captions]
        video_keys = sorted(set(caption_keys), key=lambda key: (folder_order(key[0]), key[1]))
        video_numbers = {key: number for number, key in enumerate(video_keys)}
        self.video_of = np.array([video_numbers[key] for key in caption_keys])
        """The number of each caption's video."""
        self.video_count = len(video_numbers)
        extents = [
            extent for caption_set in sets for extent in caption_set.extents or [WHOLE] * len(caption_set.captions)
        ]
        caption_clips = list(zip(self.video_of.tolist(), extents, strict=True))
        clip_numbers = {clip: number for number, clip in enumerate(sorted(set(caption_clips)))}
        self.clip_of = np.array([clip_numbers[clip] for clip in caption_clips])
        """The number of each caption's clip."""
        self.clip_count = len(clip_numbers)
        clips_by_video = defaultdict[tuple[StorePath, str], dict[int, Extent]](dict)
        for (video, extent), number in clip_numbers.items():
            clips_by_video[video_keys[video]][number] = extent
        self._clips = [
            _clip_inputs(sets, feature_index, feature_input, clips_by_video, arrays)
            for feature_index, feature_input in enumerate(inputs)
        ]
        self._texts = [_text_embeddings(sets, encoder, dim, arrays) for encoder, dim in encoders]

    def __len__(self) -> int:
        return len(self.video_of)

    def clips(self, clip_numbers: np.ndarray) -> list[torch.Tensor]:
        """Return these clips' inputs, as one tensor per feature."""
        return [torch.from_numpy(values[clip_numbers]).to(self._device).float() for values in self._clips]

    def texts(self, caption_numbers: np.ndarray) -> list[torch.Tensor]:
        """Return these captions' embeddings, as one tensor per text encoder."""
        return [torch.from_numpy(values[caption_numbers]).to(self._device) for values in self._texts]

    def batch(self, caption_numbers: np.ndarray) -> tuple[list[torch.Tensor], list[torch.Tensor], torch.Tensor]:
        """Return the inputs of these captions' clips, their embeddings, and which captions share a video."""
        video_numbers = self.video_of[caption_numbers]
        return (
            self.clips(self.clip_of[caption_numbers]),
            self.texts(caption_numbers),
            torch.from_numpy(video_numbers[:, None] == video_numbers).to(self._device),
        )


def _clip_inputs(
    sets: Sequence[CaptionSet],
    feature_index: int,
    feature_input: FeatureInput,
    clips_by_video: dict[tuple[StorePath, str], dict[int, Extent]],
    arrays: Arrays,
) -> np.ndarray:
    """Read one feature of all the clips, as clips x frames x dim."""
    most_rows = max(int(caption_set.features[feature_index].row_counts.max()) for caption_set in sets)
    frame_count = min(feature_input.frames, most_rows)
    shape = sum(map(len, clips_by_video.values())), max(frame_count, 1), feature_input.dim
    inputs = arrays.zeros(shape, np.float16 if frame_count else np.float32)
    for caption_set in sets:
        for block in captioned_blocks(caption_set.features[feature_index], caption_set.ids):
            clips = [
                (number, (name, video, _rows_in(rows, extent)))
                for name, video, rows in block
                for number, extent in clips_by_video[caption_set.folder, name].items()
            ]
            for first in range(0, len(clips), _CLIPS_AT_ONCE):
                numbers, units = zip(*clips[first : first + _CLIPS_AT_ONCE], strict=True)
                clip_inputs = feature_input.of(Block.of(units)).numpy()
                inputs[list(numbers), : clip_inputs.shape[1]] = clip_inputs
    return inputs


def positions_of(rows: Rows) -> np.ndarray:
    """Return the middle of each row of a unit, as a share of its length. Rows of unknown time are evenly spaced."""
    seconds, count = rows.end[-1] - rows.start[0], len(rows.start)
    return ((rows.start + rows.end) / 2 - rows.start[0]) / seconds if seconds > 0 else (np.arange(count) + 0.5) / count


def _rows_in(rows: Rows, extent: Extent) -> Rows:
    """Return the rows of a unit that lie in an extent, or the nearest row if none does."""
    if extent == WHOLE:
        return rows
    positions = positions_of(rows)
    first, stop = positions.searchsorted(extent)
    if first == stop:
        first = np.abs(positions - np.mean(extent)).argmin()
        stop = first + 1
    return rows.take(slice(first, stop))


def _text_embeddings(sets: Sequence[CaptionSet], encoder: Encoder, dim: int, arrays: Arrays) -> np.ndarray:
    """Encode all the captions with one encoder, as captions x dim."""
    embeddings = arrays.zeros((sum(len(caption_set.captions) for caption_set in sets), dim), np.float32)
    done = 0
    for caption_set in sets:
        for first in range(0, len(caption_set.captions), _TEXTS_AT_ONCE):
            texts = [caption.text for caption in caption_set.captions[first : first + _TEXTS_AT_ONCE]]
            embeddings[done : done + len(texts)] = encoder.encode_texts(texts, caption_set.folder.parent)
            done += len(texts)
    return embeddings


def captioned_blocks(feature: Feature, ids: list[str]) -> Iterator[Block]:
    """Read the rows of these videos and shots. A video's id gives one unit, even if the video has shots."""
    video_numbers = [number for name in ids if (number := feature.number_of(name)) is not None]
    for group in feature.in_disk_order(np.array(video_numbers, int)):
        if units := [(name, name, rows) for name, rows in filter(None, feature.read(group))]:
            yield Block.of(units)
    yield from feature.blocks(name for name in ids if name not in feature)
