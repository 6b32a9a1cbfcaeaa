"""Calibrating the gain that multiplies Grid Refine's input latents.

A refiner that was trained on underfitted renders learns to amplify its input, and overshoots on a well-fitted one.
"""

import logging

import torch
from torch import Tensor

from ..cameras import sample_farthest_cameras
from ..progress import Progress, ignore_progress
from ..splat import Splatter
from .grid import Denoiser, choose_references, denoise_tiles, validate_grid_inputs

_CALIBRATION_VIEW_COUNT = 3
_INITIAL_GAINS = (1.0, 0.6)
_MAX_EVALUATION_COUNT = 5
_GAIN_RANGE = (0.1, 4.0)


def calibrate_gain(
    denoiser: Denoiser, splatter: Splatter, reference_count: int, progress: Progress = ignore_progress
) -> float:
    """Return the gain that minimizes the latent error on a few input views, each excluded from its own references."""
    scene = splatter.scene
    input_cameras = scene.views.cameras
    indices = sample_farthest_cameras(input_cameras, _CALIBRATION_VIEW_COUNT)
    renders = [splatter.render_latents(input_cameras[index]) for index in indices]
    validate_grid_inputs(renders[0], scene, input_cameras[indices[0]], reference_count)
    reference_indices = [
        choose_references(scene, input_cameras[index], reference_count, excluded_index=index) for index in indices
    ]
    errors: dict[float, Tensor] = {}

    def evaluate_gain(gain: float) -> None:
        view_errors: list[Tensor] = []
        for index, latent, view_references in zip(indices, renders, reference_indices, strict=True):
            progress(len(errors) * len(indices) + len(view_errors), _MAX_EVALUATION_COUNT * len(indices))
            refined = denoise_tiles(denoiser, gain * latent, scene, [view_references])
            view_errors.append((refined - scene.encoding.latents[index]).ravel())
        errors[gain] = torch.cat(view_errors)

    def rank_gains() -> list[float]:
        return sorted(errors, key=lambda gain: float(errors[gain].norm()))

    for gain in _INITIAL_GAINS:
        evaluate_gain(gain)
    while len(errors) < _MAX_EVALUATION_COUNT:
        # The error is nearly linear in the gain, so least squares along the two best evaluations gives the next gain.
        best_gain, second_gain = rank_gains()[:2]
        slope = (errors[second_gain] - errors[best_gain]) / (second_gain - best_gain)
        gain = float((best_gain - slope @ errors[best_gain] / (slope @ slope).clamp(min=1e-12)).clamp(*_GAIN_RANGE))
        if any(abs(gain / evaluated_gain - 1) < 0.01 for evaluated_gain in errors):
            break
        evaluate_gain(gain)
    logging.getLogger("splatent").info("Splatent: calibrated input gain %.2f", rank_gains()[0])
    return rank_gains()[0]
