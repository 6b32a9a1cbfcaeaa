"""Draws a crop box over a few photos, so that it can be set by eye."""

import itertools

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ..cameras import Cameras, sample_diverse_views
from ..ops.images import resize_images, to_uint8
from ..scene import CropBox
from ..splat import Splatter
from ..warping import unproject_disparity
from .scene_layout import estimate_scene_layout

_IMAGE_COUNT, _PIXEL_COUNT, _POINTS_PER_EDGE = 4, 250_000, 64
_EDGE_COLOURS = "red", "lime", "deepskyblue"
"""Of the edges along the box's width, height and depth."""
_REMOVED_BRIGHTNESS = 0.3


def draw_crop_preview(splatter: Splatter, box: CropBox) -> Tensor:
    """Return (N, H, W, 3) photos in 0..1, with the box's edges drawn and what it removes darkened.

    The first is the central photo, which the box's directions refer to.
    """
    scene = splatter.scene
    layout, names = estimate_scene_layout(scene), scene.views.cameras.names
    diverse_names = [layout.input_cameras.names[i] for i in sample_diverse_views(layout.input_cameras, _IMAGE_COUNT)]
    images = []
    for name in list(dict.fromkeys([*layout.central_camera.names, *diverse_names]))[:_IMAGE_COUNT]:
        camera = splatter.input_cameras[names.index(name)]
        disparity = splatter.render_coarse(camera).disparity.cpu()
        camera = camera.scale_resolution(camera.compute_downscale_factor(_PIXEL_COUNT)).to_device(disparity.device)
        points = unproject_disparity(camera, resize_images(disparity, camera.size))[0].flatten(1).T
        brightness = torch.where(box.find_kept_points(points), 1, _REMOVED_BRIGHTNESS).view(camera.size[::-1])
        photo = scene.views.get_image(names.index(name), disparity.device, camera.size)
        image = Image.fromarray(to_uint8(photo * brightness).numpy())
        _draw_edges(ImageDraw.Draw(image), camera, box)
        images.append(torch.from_numpy(np.array(image)))
    return torch.stack(images) / 255


def _draw_edges(draw: ImageDraw.ImageDraw, camera: Cameras, box: CropBox) -> None:
    """Draw each edge in short segments, so that those behind the camera or far outside the image can be skipped."""
    linear, translation = box.transform.split([3, 1], 1)
    steps = torch.linspace(-1, 1, _POINTS_PER_EDGE)
    for (axis, colour), signs in itertools.product(enumerate(_EDGE_COLOURS), itertools.product((-1, 1), repeat=2)):
        coordinates = torch.stack([steps, *(torch.full_like(steps, sign) for sign in signs)]).roll(axis, 0)
        projected, is_inside = camera.project_points(torch.linalg.solve(linear, coordinates - translation).T)
        for index in (is_inside[:-1] & is_inside[1:]).nonzero()[:, 0].tolist():
            draw.line(projected[:2, index : index + 2].T.flatten().tolist(), colour, 2)
