"""Refined frames from between the photos, as additional training views.

Trained for long on few photos, Gaussians reproduce those with floaters and needles that show from other cameras.
Reference Refine warps the photos over the fitted surfaces, so its frames hold the Gaussians to those surfaces.
"""

from dataclasses import replace

import torch

from ..cameras import Cameras, build_pose_matrices, find_nearest_neighbours
from ..ops.images import resize_images, to_uint8
from ..ops.rotations import convert_matrices_to_rotvecs, convert_rotvecs_to_matrices
from ..progress import Progress
from ..raster.reference.backend import Backend
from ..refine.renderer import Renderer
from ..scene import Scene
from ..splat import Splatter
from ..views import create_opaque_matte

_MIN_STEPS_PER_PHOTO = 15
"""A shorter bake does not overfit, and is sharper with the photos alone."""
_VIEWS_PER_PHOTO, _MAX_VIEW_COUNT = 2, 80
_NEIGHBOUR_COUNT, _JITTER_RATIO = 4, 0.125
"""A camera lies between a photo and one of its nearest neighbours, with noise of this fraction of their distance."""


def count_synthetic_views(photo_count: int, step_count: int) -> int:
    if step_count < _MIN_STEPS_PER_PHOTO * photo_count:
        return 0
    return min(_VIEWS_PER_PHOTO * photo_count, _MAX_VIEW_COUNT)


def add_synthetic_views(scene: Scene, count: int, backend: Backend, progress: Progress) -> Scene:
    """Return the scene, which must have no extra views, with `count` refined frames after its views.

    A frame's confidence is its validity, so it has no effect where the photos disagree or saw nothing.
    """
    if not count:
        return scene
    views, cameras = replace(scene.views, encoding=None), _sample_cameras(scene, count)
    scene = replace(scene, views=views, latent_features=None, background=None, shadow_opacity=0)
    splatter, photos, mattes = Splatter(scene, backend), [], []
    for camera, frame in zip(cameras, Renderer(splatter).render_frames(cameras, progress), strict=True):
        confidence = resize_images(frame.confidence[None, None], camera.size)[0, 0]
        alpha = torch.ones_like(confidence) if frame.alpha is None else frame.alpha
        photos.append(to_uint8(frame.image))
        mattes.append(to_uint8(torch.stack([alpha, confidence])))
    views = replace(
        views,
        cameras=Cameras.concatenate([views.cameras, cameras]),
        photos=(*views.photos, *photos),
        mattes=(*(views.mattes or map(create_opaque_matte, views.photos)), *mattes),
    )
    return replace(scene, views=views, corrections=scene.corrections + splatter.interpolate_corrections(cameras))


def _sample_cameras(scene: Scene, count: int) -> Cameras:
    """Return `count` random world-space cameras, spread evenly over the photos, each with its photo's intrinsics."""
    cameras = scene.views.cameras
    neighbours = torch.tensor(find_nearest_neighbours(scene.space.to_local_cameras(cameras), _NEIGHBOUR_COUNT))
    indices = torch.arange(count) * len(cameras) // count
    starts = cameras[indices.tolist()]
    ends = cameras[neighbours[indices, torch.randint(neighbours.shape[1], (count,))].tolist()]
    fractions, offsets = 0.25 + 0.5 * torch.rand(count, 1), ends.centres - starts.centres
    noise = _JITTER_RATIO * offsets.norm(dim=1, keepdim=True) * torch.randn(count, 3)
    turns = convert_rotvecs_to_matrices(fractions * convert_matrices_to_rotvecs(ends.rotations @ starts.rotations.mT))
    poses = build_pose_matrices(turns @ starts.rotations, starts.centres + fractions * offsets + noise)
    return replace(starts, world_to_camera=poses)
