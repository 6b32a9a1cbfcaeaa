"""Isolates a scene's subject: its solid shape, a matte for each photo, and Gaussians fitted to those."""

from dataclasses import replace

from ...cameras import sample_diverse_views
from ...fit.masking import select_gaussians
from ...progress import Progress, ignore_progress, map_progress_range
from ...raster.reference.backend import Backend
from ...scene import Scene
from ...splat import Splatter
from ...views import redact_views
from ..scene_layout import estimate_scene_layout
from .cutout import WHITE, apply_matte_to_photo, replace_photos, transfer_latents
from .masks import find_exact_masks, list_hints
from .refit import add_surface_discs, refit_gaussians
from .selection import estimate_ground, extend_to_support, find_support, subsample_points
from .shape import SubjectShape

_MAX_VIEW_COUNT = 80
"""Extra views are dropped above this total. Each needs a matte, which is most of the time that isolation takes."""
_MIN_REFIT_VIEW_COUNT = 3
_KEPT_MARGIN, _FITTED_MARGIN, _DISC_INSET = 1.0, 1.5, 0.7
"""In voxels: how far outside the solid a Gaussian may lie before and after the fit, and the added discs' depth."""


def isolate_subject(scene: Scene, backend: Backend, progress: Progress = ignore_progress) -> Scene:
    """Return the scene with only the subject at `scene.subject`, on white. An isolated scene is returned as it is."""
    points = scene.subject
    if points is None or (scene.subject_masks is None and _is_finished(scene)):
        return scene
    source, scene, layout = scene, _limit_extra_views(scene), estimate_scene_layout(scene)
    splatter, support = Splatter(scene.merge_extra_views(), backend), find_support(layout, points)
    masks = find_exact_masks(splatter, len(scene.views), scene.subject_masks) if scene.subject_masks else {}
    hints = list_hints(splatter, scene.subject_masks) if scene.subject_masks and not masks else []
    shape = SubjectShape(splatter, extend_to_support(points, support), support, layout.up.float(), masks)
    with backend.reserve_cores():
        shape.estimate_solid(hints, map_progress_range(progress, 0, 0.3))
        is_kept = shape.find_inside_points(scene.gaussians.means, _KEPT_MARGIN)
        scene = select_gaussians(scene, is_kept)
        if scene.has_photos:
            mattes, windows = shape.create_mattes(map_progress_range(progress, 0.3, 0.6)), shape.photos.windows
            views, gains = splatter.scene.views, splatter.input_gains.cpu()
            cutouts = backend.map_tasks(
                lambda index: apply_matte_to_photo(views, index, windows[index], mattes[index], gains[index], True),
                range(len(views)),
                map_progress_range(progress, 0.6, 0.65),
            )
            scene = replace_photos(scene, cutouts)
            scene = replace(scene, views=redact_views(scene.views))
    if scene.has_photos:
        # The fit has no view-dependent colour, so it would degrade an imported splat.
        if scene.gaussians.colour_sh.shape[1] == 1 and len(scene.views) >= _MIN_REFIT_VIEW_COUNT:
            scene = _refit_scene(scene, shape, backend, map_progress_range(progress, 0.65, 0.97))
        scene = transfer_latents(scene, source, backend, map_progress_range(progress, 0.97, 1))
    surface_points = subsample_points(shape.create_surface_discs(0).means)
    points = surface_points if len(surface_points) >= 4 else points
    ground = replace(shape.support, noise=0.0) if shape.support else estimate_ground(scene, layout.up.float())
    return replace(scene, subject=points, subject_masks=None, ground=ground, background=scene.background or WHITE)


def _is_finished(scene: Scene) -> bool:
    """Whether there is nothing to remove. Scene files of formats 2 and 3 may hold a subject that has no mattes."""
    return scene.is_subject_alone and (scene.views.has_transparent_background or not scene.has_photos)


def _limit_extra_views(scene: Scene) -> Scene:
    views, extra_views = scene.views, scene.views.extra_views
    if extra_views is None or scene.extra_corrections is None:
        return replace(scene, views=replace(views, extra_views=None))
    indices = sample_diverse_views(extra_views.cameras, max(_MAX_VIEW_COUNT - len(views), 0))
    if not indices:
        return replace(scene, views=replace(views, extra_views=None), extra_corrections=None)
    views = replace(views, extra_views=extra_views.select_views(indices))
    return replace(scene, views=views, extra_corrections=scene.extra_corrections[indices])


def _refit_scene(scene: Scene, shape: SubjectShape, backend: Backend, progress: Progress) -> Scene:
    gaussians = add_surface_discs(scene.gaussians, shape.create_surface_discs(_DISC_INSET))
    gaussians, scale = refit_gaussians(
        gaussians, scene.views.merge_extra_views(), shape.photos.windows, backend, progress
    )
    is_kept = shape.find_inside_points(gaussians.means, _FITTED_MARGIN) & scene.find_uncropped_points(gaussians.means)
    return replace(scene, gaussians=gaussians[is_kept], render_scale=scale)
