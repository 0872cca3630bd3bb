"""Silero's voice detector, with the weights in its makers' wheel, computed for a whole stretch of sound at once."""

import functools
import importlib.metadata

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import conv1d, linear, pad

SAMPLE_RATE = 16_000
FRAME_SAMPLES = 512
"""The detector judges sound in frames of this many samples, which is 32 ms."""
RESTART_FRAMES, LEAD_FRAMES = 192, 64
"""Each stretch of the first length is also judged with a memory that begins only the second length before it."""
_CONTEXT_SAMPLES = 64
_FFT_SAMPLES = 256
_STRIDES = (1, 2, 2, 1)
_WIDTH = 128
# The convolutions of this many frames stay in a core's cache.
_BLOCK_FRAMES = 256


class VoiceDetector:
    """Tells speech from other sound, on the CPU. Several threads may use it at once."""

    def __init__(self) -> None:
        # Importing the package would set torch's number of threads.
        path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
        self._weights = weights = load_file(str(path))
        self._lstm = torch.nn.LSTM(_WIDTH, _WIDTH, batch_first=True).requires_grad_(False)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        self._lstm.load_state_dict({f"{name}_l0": weights[f"lstm_cell.{name}"] for name in names})

    @torch.inference_mode()
    def probabilities(self, sound: np.ndarray) -> np.ndarray:
        """Return how likely each frame of float32 samples is to be speech. The last frame is padded with silence.

        A long memory hears speech under steady noise best, but rhythmic sound can leave it deaf for many seconds.
        So a frame gets the higher of the probabilities with a long memory and with a short one.
        """
        if not len(sound):
            return np.zeros(0, np.float32)
        samples = pad(torch.from_numpy(sound), (_CONTEXT_SAMPLES, -len(sound) % FRAME_SAMPLES))
        frames = samples.unfold(0, _CONTEXT_SAMPLES + FRAME_SAMPLES, FRAME_SAMPLES)
        features = torch.cat([self._features(block) for block in frames.split(_BLOCK_FRAMES)])
        recalled, afresh = self._judged(features[None])[0], torch.zeros(len(features))
        if (later_count := len(features) - RESTART_FRAMES) > 0:
            later = pad(features[RESTART_FRAMES - LEAD_FRAMES :], (0, 0, 0, -later_count % RESTART_FRAMES))
            stretches = later.unfold(0, LEAD_FRAMES + RESTART_FRAMES, RESTART_FRAMES).mT
            afresh[RESTART_FRAMES:] = self._judged(stretches)[:, LEAD_FRAMES:].flatten()[:later_count]
        return torch.maximum(recalled, afresh).numpy()

    def _judged(self, features: torch.Tensor) -> torch.Tensor:
        states = self._lstm(features)[0]
        logits = linear(states.relu(), self._weights["final_conv.weight"][..., 0], self._weights["final_conv.bias"])
        return logits[..., 0].sigmoid()

    def _features(self, frames: torch.Tensor) -> torch.Tensor:
        weights = self._weights
        stretches = pad(frames, (0, _CONTEXT_SAMPLES), "reflect").unfold(1, _FFT_SAMPLES, _FFT_SAMPLES // 2)
        # This layer is a Fourier transform, and the weights of its lowest frequency are its window.
        spectrum = torch.fft.rfft(stretches * weights["stft_conv.weight"][0, 0])
        values = (spectrum.real.square() + spectrum.imag.square()).sqrt().mT
        for number, stride in enumerate(_STRIDES, 1):
            values = conv1d(values, weights[f"conv{number}.weight"], weights[f"conv{number}.bias"], stride, 1).relu()
        return values[..., 0]


@functools.cache
def voice_detector() -> VoiceDetector:
    """Return the detector that all threads of a process share."""
    return VoiceDetector()
