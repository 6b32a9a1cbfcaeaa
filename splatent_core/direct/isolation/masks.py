"""The user's masks of a subject: a few that point at it, or enough to be followed exactly.

A `splatter` here is of the scene with its extra views merged, and `view_count` is the number of views without those.
"""

import torch
from torch import Tensor

from ...cameras import Cameras, sample_diverse_views
from ...errors import SplatentError
from ...ops.images import resize_images
from ...scene import MAX_HINT_COUNT, SubjectMasks
from ...splat import Splatter
from ...warping import compute_reprojection_matrices, reproject_pixels, sample_images


def create_subject_masks(splatter: Splatter, view_count: int, cameras: Cameras | None, masks: Tensor) -> SubjectMasks:
    """Return those of the (N, H, W) `masks` that will be used, at no more than the photos' resolution."""
    if cameras is None or len(masks) != len(cameras):
        raise SplatentError(f"There are {len(masks)} masks for {len(cameras or ())} cameras. Each mask needs one.")
    indices = [index for index, mask in enumerate(masks) if (mask > 0.5).sum() >= 4]
    if not indices:
        raise SplatentError(f"The mask for {cameras.names[0]} is empty. Make the subject white.")
    positions = list(_match_views(splatter, view_count, cameras[indices]).values())
    indices = [indices[position] for position in positions or sample_diverse_views(cameras[indices], MAX_HINT_COUNT)]
    cameras = cameras[indices].resize_to([(masks.shape[2], masks.shape[1])] * len(indices))
    cameras = cameras.scale_resolution(cameras.compute_downscale_factor(splatter.input_cameras.max_pixel_count))
    images = (resize_images(masks[index][None, None].float().nan_to_num(), cameras.size)[0, 0] for index in indices)
    return SubjectMasks(cameras, tuple(image.clamp(0, 1).mul(255).round().byte().cpu() for image in images))


def find_exact_masks(splatter: Splatter, view_count: int, masks: SubjectMasks) -> dict[int, Tensor]:
    """Return the (H, W) uint8 masks that are to be followed exactly, by view index, at their photos' sizes."""
    exact_masks = {}
    for index, position in _match_views(splatter, view_count, masks.cameras).items():
        photo_camera, camera, mask = (
            splatter.scene.views.cameras[index],
            masks.cameras[position],
            masks.images[position],
        )
        if camera.size != photo_camera.size or not torch.allclose(camera.K, photo_camera.K):
            matrix = compute_reprojection_matrices(photo_camera, camera)[0].float()
            positions = reproject_pixels(matrix, torch.zeros(1, 1, *photo_camera.size[::-1]))[0]
            mask = sample_images(mask[None, None].float(), positions)[0, 0].round().byte()
        exact_masks[index] = mask
    return exact_masks


def list_hints(splatter: Splatter, masks: SubjectMasks) -> list[tuple[Cameras, Tensor]]:
    """Return each mask's local camera on the host, with the mask as (H, W) bool."""
    cameras = splatter.to_local_cameras(masks.cameras).to_device(torch.device("cpu"))
    return [(camera, image > 127) for camera, image in zip(cameras, masks.images, strict=True)]


def _match_views(splatter: Splatter, view_count: int, cameras: Cameras) -> dict[int, int]:
    """Map view indices to positions in `cameras`. The result is empty unless half of `view_count` views match.

    With fewer masks, outlines from two sources would differ visibly from frame to frame.
    """
    matches = enumerate(splatter.find_matching_inputs(cameras))
    positions = {index: position for position, index in matches if index is not None}
    return positions if 2 * len(positions) >= view_count else {}
