import numpy as np
import pytest
import torch

from benchmarks.spoken_videos import samples_of
from framebank.extractors.speech.voice_detector import (
    FRAME_SAMPLES,
    LEAD_FRAMES,
    RESTART_FRAMES,
    SAMPLE_RATE,
    voice_detector,
)
from tests.videos import SHARED, needs_shared


@needs_shared
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
def test_it_gives_the_probabilities_of_its_makers_model():
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)
    sound = samples_of(SHARED / "data/speech/librispeech-other/1688-142285-0001.flac")[: 300 * FRAME_SAMPLES + 77]
    model, samples = silero_vad.load_silero_vad(), torch.from_numpy(sound)[None]
    expected, afresh = (
        model.audio_forward(samples[:, first * FRAME_SAMPLES :], SAMPLE_RATE)[0].numpy()
        for first in (0, RESTART_FRAMES - LEAD_FRAMES)
    )
    expected[RESTART_FRAMES:] = np.maximum(expected[RESTART_FRAMES:], afresh[LEAD_FRAMES:])
    assert expected.min() < 0.1 < 0.9 < expected.max()
    assert np.abs(voice_detector().probabilities(sound) - expected).max() < 0.01
