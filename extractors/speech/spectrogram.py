"""The log-mel spectrogram that Whisper's encoder reads."""

import math

import numpy as np
import torch
import torch.nn.functional as F

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 30 * SAMPLE_RATE
_FRAME_SAMPLES, _HOP_SAMPLES = 400, 160
POSITION_SAMPLES = 2 * _HOP_SAMPLES
"""The samples of one position of the encoder, which is also the step of the timestamps."""


class Spectrogram:
    """Turns up to 30 s of sound into 3,000 frames of `mels` bands, as if silence followed it."""

    def __init__(self, mels: int, device: torch.device) -> None:
        self._filters = torch.from_numpy(_mel_filters(mels)).to(device, torch.float32)
        self._taper = torch.hann_window(_FRAME_SAMPLES, device=device)

    def __call__(self, sound: np.ndarray) -> torch.Tensor:
        """Return the bands by frame."""
        samples = torch.tensor(sound, device=self._taper.device)
        samples = F.pad(samples, (0, min(2 * _FRAME_SAMPLES, WINDOW_SAMPLES - len(samples))))
        spectra = torch.stft(samples, _FRAME_SAMPLES, _HOP_SAMPLES, window=self._taper, return_complex=True).T[:-1]
        bands = (spectra.real.square() + spectra.imag.square()) @ self._filters
        levels = F.pad(bands, (0, 0, 0, WINDOW_SAMPLES // _HOP_SAMPLES - len(bands))).clamp_(min=1e-10).log10_()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def _mel_filters(mels: int) -> np.ndarray:
    """Return triangles of equal area on Slaney's scale, which is linear up to its 15 at 1 kHz, by frequency."""
    step = math.log(6.4) / 27
    scale = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2 / 1000) / step, mels + 2)
    corners = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp(step * (scale - 15)))
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(_FRAME_SAMPLES, 1 / SAMPLE_RATE)[:, None]
    return np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)
