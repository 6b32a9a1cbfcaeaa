"""Gaussian noise that follows a scene's surfaces from frame to frame.

Particles with random values lie on the surfaces. A pixel is the sum of its visible particles, divided by the square
root of their count. No particle contributes to two pixels, so each frame is exactly white, with unit variance.
"""

import torch
from torch import Tensor

from ..cameras import Cameras, Size
from ..ops.images import resize_images
from ..progress import Progress, ignore_progress, track_progress
from ..splat import Splatter
from ..warping import unproject_disparity

_SUBDIVISIONS = 3
"""Each pixel is divided into this many rows and columns of cells. New particles are created at cell centres."""
_MIN_PARTICLES_PER_PIXEL = 5
"""A pixel with fewer visible particles gets a new one in each of its empty cells."""
_LOG_DEPTH_TOLERANCE = 0.15
"""A particle is visible if |log(its depth / rendered depth)| is below this."""
_MAX_PARTICLES_PER_CELL = 30
"""Limits the total particle count to this multiple of one frame's cell count. The oldest are dropped first."""


def generate_scene_noise(
    splatter: Splatter,
    cameras: Cameras,
    channel_count: int,
    size: Size,
    seed: int,
    progress: Progress = ignore_progress,
) -> Tensor:
    """Return (N, channel_count, h, w) noise for N cameras, on the CPU. `size` is the latent's (w, h)."""
    generator, (width, height) = torch.Generator().manual_seed(seed % 2**64), size
    noise = torch.empty(len(cameras), channel_count, height, width)
    particles, values = torch.empty(0, 3), torch.empty(0, channel_count)
    rows, columns = (torch.arange(_SUBDIVISIONS * side) // _SUBDIVISIONS for side in (height, width))
    cell_to_pixel = (rows[:, None] * width + columns).flatten()
    for index in track_progress(range(len(cameras)), progress):
        local_camera = splatter.to_local_cameras(cameras[index])
        camera = local_camera.resize_to([(_SUBDIVISIONS * width, _SUBDIVISIONS * height)]).to_device(noise.device)
        disparity = resize_images(splatter.render_coarse(local_camera).disparity, camera.size).cpu()
        visible_indices, cells = _find_visible_particles(particles, camera, disparity)
        counts = cell_to_pixel[cells].bincount(minlength=width * height)
        empty_cells = (counts < _MIN_PARTICLES_PER_PIXEL)[cell_to_pixel].index_fill(0, cells, False).nonzero()[:, 0]
        new_values = torch.randn(len(empty_cells), channel_count, generator=generator)
        pixels = cell_to_pixel[torch.cat([cells, empty_cells])]
        sums = torch.zeros(width * height, channel_count).index_add_(
            0, pixels, torch.cat([values[visible_indices], new_values])
        )
        noise[index] = (sums.T / pixels.bincount().sqrt()).view(channel_count, height, width)
        max_particle_count = _MAX_PARTICLES_PER_CELL * len(cell_to_pixel)
        particles = torch.cat([particles, unproject_disparity(camera, disparity)[0].flatten(1).T[empty_cells]])[
            -max_particle_count:
        ]
        values = torch.cat([values, new_values])[-max_particle_count:]
    return noise


def _find_visible_particles(particles: Tensor, camera: Cameras, disparity: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the particles on the visible surface, and the flat index of the cell of each."""
    (x, y, depth), is_inside = camera.project_points(particles)
    indices = is_inside.nonzero()[:, 0]
    cells = y[indices].long() * camera.size[0] + x[indices].long()
    is_on_surface = (depth[indices] * disparity.flatten()[cells]).log().abs() < _LOG_DEPTH_TOLERANCE
    return indices[is_on_surface], cells[is_on_surface]
