"""Applies mattes to a scene's photos, so that they show an object in empty space, as a transparent capture's do."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...fit.fitting import enable_seeded_optimization
from ...fit.latents import fit_latent_features
from ...ops.images import apply_box_blur, fill_holes, to_uint8
from ...progress import Progress
from ...raster.reference.backend import Backend
from ...scene import Scene
from ...surfaces import dilate_images
from ...views import Views
from .window import Window

WHITE = (1.0, 1.0, 1.0)
_FRINGE_WIDTH = 2
"""Within this many pixels of an outline, a photo mixes the subject's colour with its background's."""
_MIN_CONTRAST = 0.1


def apply_matte_to_photo(
    views: Views, index: int, window: Window, matte: Tensor, gain: Tensor, removes_fringe: bool
) -> tuple[Tensor, Tensor]:
    """Return a view's (H, W, 3) photo over white and its (H, W, 2) matte, as uint8.

    `matte` is the (2, h, w) alpha and validity of `window`, outside which all is empty. The (3, 1, 1) exposure `gain`
    is divided out, because it would tint the white. Unusable pixels are inpainted from the usable ones.
    """
    image, (alpha, validity) = window.read_image(views.photos[index]), matte.split(1)
    if views.mattes:
        old_alpha, old_validity = window.read_image(views.mattes[index]).split(1)
        image = 1 + (image - 1) / old_alpha.clamp(min=1e-3)
        alpha, validity = alpha.minimum(old_alpha), validity.minimum(old_validity)
    image = (_remove_fringe(image, alpha) if removes_fringe else image) / gain
    photo, full_matte = (
        torch.full_like(views.photos[index], 255),
        views.photos[index].new_zeros(*views.photos[index].shape[:2], 2),
    )
    photo[window.rows, window.columns] = to_uint8(1 + alpha * (image.clamp(0, 1) - 1))
    full_matte[..., 1] = 255
    full_matte[window.rows, window.columns] = to_uint8(torch.cat([alpha, validity]))
    return photo, full_matte


def _remove_fringe(image: Tensor, alpha: Tensor) -> Tensor:
    """Subtract the background's share from the colours of a (3, h, w) `image` near the outline of (1, h, w) `alpha`."""
    is_subject = (alpha > 0.5).float()
    interior, exterior = -dilate_images(torch.cat([-is_subject, is_subject - 1]), _FRINGE_WIDTH)
    weights = torch.stack([interior, exterior])[:, None]
    foreground, background = fill_holes(image * weights, weights)
    contrast = background - foreground
    shares = ((image - foreground) * contrast).sum(0) / (contrast.square().sum(0) + _MIN_CONTRAST**2)
    image = image - shares.clamp(0, 1) * contrast * (1 - interior)
    # The outermost pixels are mostly background, so what remains of them is noise.
    return foreground.lerp(image, (4 * apply_box_blur(alpha, 3) - 2.5).clamp(0, 1).maximum(interior))


def replace_photos(scene: Scene, cutouts: Sequence[tuple[Tensor, Tensor]]) -> Scene:
    """Return the scene with the (photo, matte) of each view and then each extra view, and with exposure gains of 1.

    Its latents are removed.
    """
    photos, mattes = zip(*cutouts, strict=True)
    views, count = scene.views, len(scene.views)
    extra_views = views.extra_views and replace(views.extra_views, photos=photos[count:], mattes=mattes[count:])
    views = replace(views, photos=photos[:count], mattes=mattes[:count], extra_views=extra_views, encoding=None)
    corrections = replace(scene.corrections, log_gains=0 * scene.corrections.log_gains)
    extra_corrections = scene.extra_corrections and replace(
        scene.extra_corrections, log_gains=0 * scene.extra_corrections.log_gains
    )
    return replace(
        scene, views=views, corrections=corrections, extra_corrections=extra_corrections, latent_features=None
    )


def transfer_latents(scene: Scene, source: Scene, backend: Backend, progress: Progress) -> Scene:
    """Give `scene` the latents of `source`, whose photos it has cut out or masked, without a VAE.

    Empty space gets the estimated latent of white, and masked pixels are inpainted.
    """
    encoding = source.views.encoding
    if encoding is None:
        return scene
    white, latents = source.estimate_colour_latent(WHITE), []
    for index, latent in enumerate(encoding.latents):
        alpha, validity = scene.views.get_matte(index, latent.device, (latent.shape[2], latent.shape[1])).split(1)
        weight = (validity > 0.99).float()[None]
        latents.append(fill_holes(white.lerp(latent, alpha) * weight, weight)[0])
    scene = replace(scene, views=replace(scene.views, encoding=replace(encoding, latents=tuple(latents))))
    with enable_seeded_optimization(0):
        return fit_latent_features(scene, backend, progress)
