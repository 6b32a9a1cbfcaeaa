"""The hole mask of Reference Refine: the regions that no photo observed, or that are warped through wrong geometry."""

from torch import Tensor

from ..cameras import Size
from ..ops.images import apply_box_blur, resize_images
from ..raster.reference.blend import COLOUR_ERROR, RAY_WEIGHT
from ..surfaces import compute_norms

_ROUGHNESS_WINDOW = 5
_FULL_SMEAR = 0.09
"""The smear at which a pixel counts as much towards a hole as an unobserved pixel does."""
_UNOBSERVED_RADIUS, _SMEAR_RADIUS = 0.02, 0.03
"""Box filter radii, as fractions of the square root of the pixel count. Much smaller specks and islands are removed."""


def estimate_smear(samples: Tensor, weights: Tensor, plane_vectors: Tensor) -> Tensor:
    """Return (F, 1, h, w) values in 0..1 that rise where the blended references are visibly distorted.

    Distortion needs three conditions, so their measures are multiplied: the references' rays are at an angle to the
    frame's, their colours differ from the Gaussians', and the surface is rough. `samples` and `weights` are the results
    of `Backend.sample_references` and `Backend.compute_blend_weights`.
    """
    squared_errors = samples[:, :, COLOUR_ERROR] / samples[:, :, RAY_WEIGHT].clamp(min=1e-6)
    warp_error = squared_errors.sqrt_().mul_(weights).sum(1, keepdim=True)
    normals = plane_vectors / compute_norms(plane_vectors).clamp(min=1e-12)
    roughness = (1 - compute_norms(apply_box_blur(normals, _ROUGHNESS_WINDOW))).clamp(min=0)
    return (warp_error * roughness.sqrt().sqrt() / _FULL_SMEAR).clamp(max=1)


def create_hole_mask(observed: Tensor, smear: Tensor, size: Size) -> Tensor:
    """Return the (F, H, W) binary mask at `size`, from (F, 1, h, w) `observed` and `smear` in 0..1.

    A pixel is a hole if most of its neighbourhood is unobserved or smeared. The thresholded field is smooth and is
    continuous in the camera pose, so the mask's outlines move steadily along a path.
    """
    score = _apply_tent_blur(1 - observed, _UNOBSERVED_RADIUS) + _apply_tent_blur(smear, _SMEAR_RADIUS)
    return (resize_images(score, size)[:, 0] > 0.5).float()


def _apply_tent_blur(planes: Tensor, relative_radius: float) -> Tensor:
    width = 2 * round(relative_radius * planes[0, 0].numel() ** 0.5) + 1
    return apply_box_blur(apply_box_blur(planes, width), width)
