"""Photometric and depth losses. Each is the sum of one mean per view, so it is independent of the batch size.

Disparity is 1 / depth. A photo's detail is its RGB minus most of the local mean. A matte has two planes: the subject's
opacity, and a validity mask that is 0 at pixels to ignore.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.images import apply_box_blur, compute_ssim_map
from ...warping import compute_border_distance, reproject_pixels, sample_images

SSIM_WEIGHT = 0.2
DEPTH_TV_WEIGHT, REPROJECTION_WEIGHT, STEREO_WEIGHT = 0.1, 3.0, 0.1
"""Weights of the depth losses, relative to the photometric loss."""
NEIGHBOUR_COUNT = 3
MAX_REPROJECTION_ERROR = 0.15
"""The clamp on a neighbour's per-pixel error, and the error of a pixel that reprojects outside the neighbour."""
ALPHA_EPSILON = 1e-4
"""Added to alpha and to disparity, so that empty pixels have disparity 1, the scene's typical depth."""
MATTE_THRESHOLD = 0.99
"""Matte values above this count as fully opaque or fully valid."""
EXPOSURE_ROW_STRIDE, CLIPPING_THRESHOLD, OUTLIER_SCALE, MIN_EXPOSURE_ALPHA = 3, 0.98, 0.1, 0.1
"""For exposure sums: the row stride, the photo value that counts as clipped, the RMS error that halves a pixel's
weight, and the smallest divisor when colour is un-premultiplied.
"""
PHOTO, DETAIL, STEREO, OPACITY, USABLE = 0, 3, 6, 7, 8
"""The plane offset of each field in `SurfaceBatch.targets`."""


class SurfaceBatch(NamedTuple):
    """The training targets of V views of one size, each with K neighbouring views."""

    targets: Tensor
    """(any, 7 or 9, H, W): photo RGB, detail RGB, stereo disparity (0 if unknown) and an optional matte."""
    target_indices: Tensor
    """(V,) indices into `targets`."""
    backgrounds: Tensor
    """(V, 3) RGB."""
    gains: Tensor
    """(V, 3) exposure gains, which multiply the render."""
    sources: Tensor
    """(any, h, w, 4): every view's detail. With one padding channel, a CPU reads two pixels in one SIMD load."""
    neighbours: Tensor
    """(V, K) indices into `sources`."""
    neighbour_gains: Tensor
    """(V, K, 3)"""
    transfers: Tensor
    """(V, K, 3, 4) matrices from a view's (x, y, 1, disparity) to homogeneous coordinates in a neighbour."""


def compute_photometric_loss(images: Tensor, photos: Tensor) -> Tensor:
    """A mix of L1 and 1 − SSIM between (V, 3, H, W) images and photos, summed over views."""
    return len(images) * (images - photos).abs().mean().lerp(1 - compute_ssim_map(images, photos).mean(), SSIM_WEIGHT)


def apply_mattes(photos: Tensor, mattes: Tensor, backgrounds: Tensor, renders: Tensor) -> Tensor:
    """(V, 3, H, W) targets for `renders`, from photos that are composited over white and their (V, 2, H, W) mattes.

    The white is replaced by `backgrounds`. Invalid pixels take the render's value, so their error is 0.
    """
    return renders.detach().lerp(photos + (1 - mattes[:, :1]) * (backgrounds - 1), mattes[:, 1:])


def compute_surface_loss(planes: Tensor, batch: SurfaceBatch) -> tuple[Tensor, Tensor]:
    """The photometric and depth loss of a render, and its (V, 2, 3) exposure sums.

    `planes` is (V, 5, H, W): premultiplied RGB, premultiplied disparity and alpha.
    """
    targets, gains = batch.targets.index_select(0, batch.target_indices), batch.gains[..., None, None]
    photos, details, stereo, mattes = targets.tensor_split([DETAIL, STEREO, OPACITY], 1)
    (colour, disparity, alpha), backgrounds = planes.split([3, 1, 1], 1), batch.backgrounds[..., None, None]
    exposure = compute_exposure_sums((colour * gains).detach(), alpha.detach(), photos, mattes[:, 1:])
    colour = torch.addcmul(colour, 1 - alpha, backgrounds) * gains
    disparity = (disparity + ALPHA_EPSILON) / (alpha + ALPHA_EPSILON)
    if mattes.shape[1]:
        opacity, usable = mattes.split(1, 1)
        photos = apply_mattes(photos, mattes, backgrounds * gains, colour)
        disparity = torch.where(opacity * usable > MATTE_THRESHOLD, disparity, disparity.detach())
    log_disparity = disparity.log()
    depth_losses = (
        DEPTH_TV_WEIGHT * _compute_total_variation(log_disparity)
        + REPROJECTION_WEIGHT * _compute_reprojection_error(disparity, details / gains, batch)
        # Only the stereo term constrains the depth of a surface that is visible in a single photo.
        + STEREO_WEIGHT * ((log_disparity - stereo.clamp(min=1e-9).log()).abs() * (stereo > 0)).mean()
    )
    return compute_photometric_loss(colour, photos) + len(planes) * depth_losses, exposure


def _compute_total_variation(values: Tensor) -> Tensor:
    return (values.diff(dim=-1).abs().sum() + values.diff(dim=-2).abs().sum()) / values.numel()


def _compute_reprojection_error(disparity: Tensor, details: Tensor, batch: SurfaceBatch) -> Tensor:
    """The mean L1 error between each view's detail and its neighbours', warped through the rendered disparity.

    A semi-transparent volume can minimise the photometric loss as well as a surface does, but not this term.
    """
    neighbour_count = batch.neighbours.shape[1]
    positions = reproject_pixels(batch.transfers, disparity[:, None])[0].flatten(0, 1)
    neighbour_details = batch.sources.index_select(0, batch.neighbours.flatten())[..., :3].movedim(-1, 1)
    warped = sample_images(neighbour_details, positions).unflatten(0, (-1, neighbour_count))
    warped = warped / batch.neighbour_gains[..., None, None]
    errors = (warped - details[:, None]).abs().mean(2).clamp(max=MAX_REPROJECTION_ERROR)
    is_inside = compute_border_distance(positions).view_as(errors) > 0
    errors = apply_box_blur(torch.where(is_inside, errors, MAX_REPROJECTION_ERROR), 3)
    if neighbour_count < NEIGHBOUR_COUNT:
        return errors.mean()
    return (errors.sum(1) - errors.amax(1)).mean() / (neighbour_count - 1)  # The worst neighbour is often occluded.


def compute_exposure_sums(colour: Tensor, alpha: Tensor, photos: Tensor, usable: Tensor) -> Tensor:
    """(V, 2, 3) weighted RGB sums of the renders and of the photos, whose ratio estimates the exposure correction.

    `colour` is premultiplied and includes the current gains. `usable` is the validity mask, and may have 0 channels.
    """
    colour, alpha, photos, usable = (plane[:, :, ::EXPOSURE_ROW_STRIDE] for plane in (colour, alpha, photos, usable))
    rendered = colour / alpha.clamp(min=MIN_EXPOSURE_ALPHA)
    # Large errors come from wrong geometry or transient objects, and clipped pixels do not constrain the gain.
    errors = (photos - rendered).square().mean(1, keepdim=True) / OUTLIER_SCALE**2
    weights = (photos < CLIPPING_THRESHOLD) / (1 + errors.square())
    weights = weights * (usable > MATTE_THRESHOLD) if usable.shape[1] else weights
    return (weights[:, None] * torch.stack([rendered, photos], 1)).sum((3, 4))
