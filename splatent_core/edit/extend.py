"""Adds views to a fitted scene and fine-tunes its Gaussians."""

from dataclasses import replace

import torch
from torch import Tensor

from ..cameras import Cameras
from ..errors import SplatentError
from ..fit.fitting import enable_seeded_optimization
from ..fit.initialization import Initialization
from ..fit.latents import fit_latent_features
from ..fit.point_cloud import PointCloud
from ..fit.pose_exposure import FixedCorrections
from ..fit.presets import DEFAULT_EXTEND_STEPS, SurfaceFitConfig
from ..fit.surface import SurfaceOptimizer
from ..gaussians import Gaussians
from ..ops.images import crop_centre, resize_images, to_uint8
from ..progress import Progress, ignore_progress, map_progress_range, track_progress
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..splat import Splatter
from ..vae import Vae, VaeFingerprint
from ..warping import unproject_disparity
from .added_views import append_views, match_cameras_to_frames
from .recolour import get_fit_images, shift_colours

_SEED_PIXEL_COUNT = 20_000
_LEARNING_RATE_SCALE = 0.3
"""Below 1, because most Gaussians have already converged."""


def add_views(
    scene: Scene,
    cameras: Cameras,
    images: Tensor,
    backend: Backend,
    vae: Vae | None = None,
    steps: int = DEFAULT_EXTEND_STEPS,
    progress: Progress = ignore_progress,
) -> Scene:
    """Add (N, 3, H, W) `images` in 0..1 as input views, and fine-tune for `steps` steps.

    `vae` is required if the scene has latents. Fine-tuning has no view-dependent colour and would degrade an imported
    splat, so it is skipped for such scenes: existing Gaussians keep their geometry and higher SH bands, and new
    Gaussians fill the holes.
    """
    size = images.shape[3], images.shape[2]
    cameras = scene.crop_to_latent_grid(
        match_cameras_to_frames(cameras, len(images), size, vae.ratio if vae else 8, "`cameras`")
    )
    images, latents = crop_centre(images, cameras.size), []
    if encoding := scene.views.encoding:
        if vae is None:
            raise SplatentError("This scene has latents, so new views need them too. Connect the scene's VAE.")
        encoding.vae.require_same_space(VaeFingerprint.from_vae(vae), "the scene")
        latents = [
            vae.encode(images[i][None])[0]
            for i in track_progress(range(len(images)), map_progress_range(progress, 0, 0.2))
        ]
    old_count, pixel_count = len(scene.views), scene.views.cameras.scale_resolution(scene.render_scale).max_pixel_count
    corrections = Splatter(scene, backend).interpolate_corrections(cameras)
    scene = append_views(scene, cameras, [to_uint8(image) for image in images], latents, corrections)
    added_indices = list(range(old_count, len(scene.views)))
    with enable_seeded_optimization(0):
        initialization = _seed_gaussians(scene, added_indices, backend, map_progress_range(progress, 0.2, 0.3))
        if not scene.has_photos or scene.gaussians.colour_sh.shape[1] > 1:
            scene = _recolour_to_match_views(
                scene, initialization.gaussians, added_indices, backend, map_progress_range(progress, 0.3, 0.9)
            )
            return fit_latent_features(scene, backend, map_progress_range(progress, 0.9, 1))
        config = SurfaceFitConfig(
            steps,
            round(1.05 * len(initialization.gaussians)),
            pixel_count,
            learning_rate_scale=_LEARNING_RATE_SCALE,
            flatten_at=(),
        )
        local_cameras = scene.space.to_local_cameras(scene.views.cameras).to_device(backend.device)
        fixed_corrections = FixedCorrections(scene.corrections, backend.device)
        optimizer = SurfaceOptimizer(config, scene.views, local_cameras, initialization, fixed_corrections, backend)
        # Repeat the added views, so that they make up about half of the samples.
        optimizer.view_indices += added_indices * (old_count // len(added_indices))
        gaussians = optimizer.run_optimization(steps, config.views_per_step, map_progress_range(progress, 0.3, 0.9))
        scene = replace(scene, gaussians=gaussians.to(torch.device("cpu")), render_scale=optimizer.render_scale)
        return fit_latent_features(scene, backend, map_progress_range(progress, 0.9, 1))


def _recolour_to_match_views(
    scene: Scene, gaussians: Gaussians, added_indices: list[int], backend: Backend, progress: Progress
) -> Scene:
    """Return the scene with `gaussians`, recoloured so that the added views match their photos.

    The target for every other view is its render from the scene's current Gaussians.
    """
    old_splatter, new_splatter = Splatter(scene, backend), Splatter(replace(scene, gaussians=gaussians), backend)
    changes = []
    for index, image in enumerate(track_progress(get_fit_images(scene), map_progress_range(progress, 0, 0.3))):
        camera = old_splatter.input_cameras[index]
        target = image if index in added_indices else old_splatter.render_coarse(camera).colour[0].cpu()
        changes.append(target - new_splatter.render_coarse(camera).colour[0].cpu())
    return shift_colours(new_splatter.scene, changes, backend, map_progress_range(progress, 0.3, 1))


def _seed_gaussians(scene: Scene, added_indices: list[int], backend: Backend, progress: Progress) -> Initialization:
    """Add Gaussians where an added view is opaque but the rendered alpha is low, at the inpainted depth."""
    device, depth_maps = backend.device, {}
    for index in track_progress(added_indices, progress):
        splatter = Splatter(scene, backend)
        camera = splatter.input_cameras[index]
        render, scale = splatter.render_coarse(camera), camera.compute_downscale_factor(_SEED_PIXEL_COUNT)
        small_camera = camera.scale_resolution(scale)
        disparity = resize_images(render.disparity, small_camera.size)
        is_uncovered = resize_images(render.alpha, small_camera.size) < 0.7
        depth_maps[index] = disparity
        colours = scene.views.get_image(index, device, scale) / scene.corrections.compute_gains(device)[index]
        cloud = PointCloud(unproject_disparity(small_camera, disparity)[0].flatten(1).T, colours.flatten(1).T)
        cloud = cloud[(is_uncovered & (scene.views.get_matte(index, device, scale)[0] > 0.5)).flatten()]
        if len(cloud) > 3:
            scene = replace(
                scene, gaussians=scene.gaussians + cloud.to_gaussians(0.8, small_camera).to(torch.device("cpu"))
            )
    return Initialization(scene.gaussians, depth_maps, torch.zeros(len(scene.views)))
