"""The script that most people write: decord, open_clip's transform, and fp32 batches within one video."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

ARCHITECTURE = "ViT-B-32-quickgelu"
_BATCH_SIZE = 32


class Extraction(NamedTuple):
    """What a contender computed, and how long that took without its start-up."""

    embeddings: dict[str, np.ndarray]
    """Each video's rows, by the stem of its file name."""
    seconds: float

    @property
    def rows_per_second(self) -> float:
        return sum(map(len, self.embeddings.values())) / self.seconds


def frame_each_second(frame_count: int, fps: float) -> np.ndarray:
    """Return the index of the frame in the middle of each second, for a video with a constant frame rate."""
    duration = frame_count / fps
    edges = np.minimum(np.arange(math.ceil(duration - 1e-3) + 1), duration)
    return ((edges[:-1] + edges[1:]) / 2 * fps + 1e-4).astype(int)


def frames_by_decord(path: Path) -> np.ndarray:
    import decord

    reader = decord.VideoReader(str(path))
    return reader.get_batch(frame_each_second(len(reader), reader.get_avg_fps())).asnumpy()


def frames_by_pyav(path: Path) -> np.ndarray:
    """Return the same frames more slowly, for a reference on a machine without decord."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        wanted = frame_each_second(stream.frames, float(stream.average_rate)).tolist()
        frames = {at: frame for at, frame in enumerate(container.decode(stream)) if at in wanted}
        return np.stack([frames[at].to_ndarray(format="rgb24") for at in wanted])


def extract(videos: list[Path], weights: Path, device: str, read_frames: Callable[[Path], np.ndarray]) -> Extraction:
    """Embed one frame a second of each video, one video after another."""
    import open_clip
    import torch
    from PIL import Image

    model, _, transform = open_clip.create_model_and_transforms(ARCHITECTURE, str(weights), device=device)
    model.eval()
    torch.set_grad_enabled(False)
    model.encode_image(torch.zeros(_BATCH_SIZE, 3, 224, 224, device=device)).cpu()
    read_frames(videos[0])  # which imports the decoder

    embeddings, began = {}, time.perf_counter()
    for path in videos:
        batches = torch.stack([transform(Image.fromarray(frame)) for frame in read_frames(path)]).split(_BATCH_SIZE)
        embeddings[path.stem] = torch.cat([model.encode_image(batch.to(device)) for batch in batches]).cpu().numpy()
    return Extraction(embeddings, time.perf_counter() - began)
