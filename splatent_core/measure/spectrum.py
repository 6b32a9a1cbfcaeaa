"""Radial power spectra, which measure the high-frequency detail of latents."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..errors import wrap_load_errors
from ..system.files import write_atomically

BAND_COUNT = 16
FREQUENCIES = (torch.arange(BAND_COUNT) + 0.5) / (2 * BAND_COUNT)
"""The centre of each band, in cycles per latent pixel."""


def compute_power_spectrum(latent: Tensor) -> Tensor:
    """Return the (BAND_COUNT,) mean power of a (C, h, w) latent by radial frequency. Empty bands are NaN."""
    height, width = latent.shape[-2:]
    window = torch.hann_window(height)[:, None] * torch.hann_window(width)
    power = torch.fft.fft2((latent - latent.mean((1, 2), keepdim=True)) * window).abs().square().mean(0)
    radii = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.fftfreq(width))
    band_indices = (radii * 2 * BAND_COUNT).long().flatten()
    sums, counts = band_indices.bincount(power.flatten(), BAND_COUNT), band_indices.bincount(minlength=BAND_COUNT)
    return (sums / counts / window.square().sum())[:BAND_COUNT].float()


def plot_spectra(spectra: Mapping[str, Tensor], path: Path) -> None:
    with wrap_load_errors("matplotlib (install the `measure` extra)"):
        from matplotlib.figure import Figure
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    for label, spectrum in spectra.items():
        axes.semilogy(FREQUENCIES, spectrum, label=label)
    axes.set(xlabel="cycles per latent pixel", ylabel="mean power", title="Latent spectrum")
    axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
