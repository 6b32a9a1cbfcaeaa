"""Encodes a fitted scene with a VAE, without refitting its geometry."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from ..fit.fitting import enable_seeded_optimization
from ..fit.latents import fit_latent_features
from ..progress import Progress, ignore_progress, map_progress_range
from ..raster.reference.backend import Backend
from ..scene import Scene
from ..vae import Vae, VaeFingerprint
from ..views import Views


def encode_scene(
    scene: Scene,
    vae: Vae,
    backend: Backend,
    progress: Progress = ignore_progress,
    cached_latents: Mapping[Tensor, Tensor] | None = None,
) -> Scene:
    """Encode the scene's photos with `vae`, and solve for the Gaussians' latent features.

    Photos are cropped to whole latent pixels and otherwise unchanged. `cached_latents` maps photo tensors, by identity,
    to latents that need no encoding. It defaults to the scene's own latents if they are from `vae`.
    """
    if cached_latents is None:
        is_approximate = scene.background is not None or scene.crop_boxes  # They were cut out without a VAE.
        cached_latents = {} if is_approximate else get_cached_latents(scene.views, vae)
    scene = replace(scene, views=scene.views.encode_latents(vae, map_progress_range(progress, 0, 0.8), cached_latents))
    with enable_seeded_optimization(0):
        return fit_latent_features(scene, backend, map_progress_range(progress, 0.8, 1))


def get_cached_latents(views: Views, vae: Vae) -> dict[Tensor, Tensor]:
    """Map each photo to its latent. The result is empty unless `views` were encoded with `vae`."""
    if views.encoding is None or not views.encoding.vae.is_same_space(VaeFingerprint.from_vae(vae)):
        return {}
    return dict(zip(views.photos, views.encoding.latents, strict=True))
