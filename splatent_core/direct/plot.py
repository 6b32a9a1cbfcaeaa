"""An orthographic top view of a scene, its input cameras and a camera path."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ..cameras import Cameras
from ..gaussians import SH_C0
from ..ops.images import apply_box_blur, fill_holes, to_uint8
from ..scene import Scene
from .upright import VIEWER_DISTANCE, UprightSpace

_IMAGE_SIDE, _OVERSAMPLING = 768, 2
_BACKGROUND_COLOUR, _INPUT_COLOUR, _PATH_COLOUR = (24, 26, 30), (90, 170, 255), (255, 160, 40)
_MAX_MARKER_COUNT = 48


def plot_top_view(scene: Scene, path: Cameras | None = None) -> Tensor:
    """Return the plot as an (H, W, 3) uint8 image. The most central input camera faces the top of the image."""
    upright, side = UprightSpace.from_scene_layout(scene), _IMAGE_SIDE * _OVERSAMPLING
    input_cameras = upright.transform_cameras(scene.views.cameras)
    path_cameras = upright.transform_cameras(path) if path else None
    all_cameras = Cameras.concatenate([input_cameras, path_cameras] if path_cameras else [input_cameras])
    half_extent = 1.25 * float(all_cameras.centres[:, ::2].abs().max().clamp(min=1))

    def project_to_pixels(points: Tensor) -> Tensor:
        return side / 2 * (1 + points[..., ::2] * points.new_tensor([1, -1]) / half_extent)

    gaussians = scene.gaussians
    points = upright.transform_points(scene.space.to_world_points(gaussians.means))
    colours = torch.nn.functional.pad((0.5 + SH_C0 * gaussians.colour_sh[:, 0]).clamp(0, 1), (0, 1), value=1)
    cells = (project_to_pixels(points) / 4).floor()
    is_below_cameras = points[:, 1] > input_cameras.centres[:, 1].min() - 0.1 * VIEWER_DISTANCE  # Excludes ceilings.
    is_inside = ((cells >= 0) & (cells < side // 4)).all(1)
    indices = (is_inside & is_below_cameras & (gaussians.opacities > 0.1)).nonzero()[:, 0]
    indices = indices[points[indices, 1].argsort(descending=True)]
    top_colours = np.zeros((side // 4, side // 4, 4), np.float32)  # numpy keeps the last write to a repeated index.
    top_colours[cells[indices, 1].long().numpy(), cells[indices, 0].long().numpy()] = colours[indices].numpy()
    colour, coverage = torch.from_numpy(top_colours).permute(2, 0, 1)[None].split([3, 1], 1)
    opacity = 0.7 * (apply_box_blur(coverage, 15) * 12).clamp(max=1) ** 2
    ground = (torch.tensor(_BACKGROUND_COLOUR)[:, None, None] / 255).lerp(fill_holes(colour, coverage), opacity)
    image = Image.fromarray(to_uint8(ground[0]).numpy()).resize((side, side), Image.Resampling.BILINEAR)

    draw = ImageDraw.Draw(image)
    if path_cameras:
        draw.line(project_to_pixels(path_cameras.centres).flatten().tolist(), _PATH_COLOUR, 5)
    markers = {"photos": (input_cameras, _INPUT_COLOUR)}
    if path_cameras:
        stride = -(-len(path_cameras) // _MAX_MARKER_COUNT)
        markers["path"] = path_cameras[range(0, len(path_cameras), stride)], _PATH_COLOUR
    for row, (label, (cameras, colour)) in enumerate(markers.items()):
        triangle = cameras.K.new_tensor([[0, 0, 0], [-0.45, 0, 1], [0.45, 0, 1]]) * (0.07 * half_extent)
        for corners in project_to_pixels(cameras.centres[:, None] + triangle @ cameras.rotations):
            draw.polygon(corners.flatten().tolist(), colour, _BACKGROUND_COLOUR, 2)
        draw.text((24, 16 + 48 * row), label, colour, font_size=40, stroke_width=3, stroke_fill=_BACKGROUND_COLOUR)
    return torch.from_numpy(np.array(image.reduce(_OVERSAMPLING)))
