"""Grid Refine, the paper's refiner: one UNet pass over a grid of the rendered latent and its nearest input latents."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cameras import Cameras, compute_pose_distances
from ..errors import SplatentError
from ..ops.images import resize_images
from ..ops.memory import RENDER_MEMORY_SETTINGS, run_with_oom_retry
from ..progress import Progress, ignore_progress
from ..scene import Scene

LATENT_SCALE = 0.18215
TIMESTEP = 300
# The cumulative product of alphas at TIMESTEP, in Stable Diffusion's "scaled linear" noise schedule.
_ALPHA_CUMPROD = float(
    (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64) ** 2)[: TIMESTEP + 1].prod()
)
INPUT_FACTOR = _ALPHA_CUMPROD**-0.5
SIGMA = (1 / _ALPHA_CUMPROD - 1) ** 0.5

GRID_LAYOUTS = {0: (1, 1), 1: (2, 1), 3: (2, 2), 5: (2, 3)}
"""The grid's (rows, columns) for each supported reference count."""
DEFAULT_REFERENCE_COUNT = 3
_SD_PROBE_MEANS = (5.3, 4.6, 2.9, 2.8, 0.3, -1.2, -3.2, -1.0, 3.2, -1.6, 2.1, 3.1, 1.8, 0.5, -0.1, 0.9)
"""The quadrant means of each channel of `VaeFingerprint.probe` (a fixed image's latent), for the SD 1 and 2 VAE."""


class Denoiser(Protocol):
    def __call__(self, grids: Tensor) -> Tensor:
        """Return the x₀ estimate INPUT_FACTOR·z − SIGMA·UNet(z), where z is LATENT_SCALE·`grids`.

        `grids` and the result are unscaled (N, 4, H, W) latents.
        """

    def get_batch_size(self, grid: Tensor) -> int:
        """Return how many grids of this shape fit in free memory."""


def make_grid(tiles: Sequence[Tensor]) -> Tensor:
    """Arrange (C, h, w) tiles in row-major order into one (C, rows·h, columns·w) grid."""
    rows, columns = GRID_LAYOUTS[len(tiles) - 1]
    return torch.cat([torch.cat(list(tiles[row * columns : (row + 1) * columns]), -1) for row in range(rows)], -2)


def choose_references(scene: Scene, camera: Cameras, count: int, excluded_index: int | None = None) -> list[int]:
    """Return the indices of the `count` input views nearest in pose, nearest first. They repeat if too few exist."""
    distances = compute_pose_distances(
        scene.space.to_local_cameras(camera), scene.space.to_local_cameras(scene.views.cameras)
    )[0]
    order = [index for index in distances.argsort(stable=True).tolist() if index != excluded_index]
    return [order[rank % len(order)] for rank in range(count)]


def get_reference_tiles(scene: Scene, indices: Sequence[int], like: Tensor) -> list[Tensor]:
    """Return the input latents at `indices` with the height and width of `like`.

    Each is resized to the same longer side, then centre-cropped or zero-padded, so its aspect ratio is preserved.
    """
    height, width = like.shape[-2:]
    tiles = []
    for index in indices:
        latent = scene.encoding.latents[index]
        factor = max(height, width) / max(latent.shape[-2:])
        size = max(round(latent.shape[-1] * factor), 1), max(round(latent.shape[-2] * factor), 1)
        horizontal_padding, vertical_padding = width - size[0], height - size[1]
        padding = (
            horizontal_padding // 2,
            horizontal_padding - horizontal_padding // 2,
            vertical_padding // 2,
            vertical_padding - vertical_padding // 2,
        )
        tiles.append(F.pad(resize_images(latent[None], size)[0], padding))
    return tiles


def refine_latents(
    denoiser: Denoiser,
    latents: Tensor,
    scene: Scene,
    cameras: Cameras,
    reference_count: int = DEFAULT_REFERENCE_COUNT,
    gain: float = 1.0,
    progress: Progress = ignore_progress,
) -> Tensor:
    """Refine (N, 4, h, w) latents, one per world-space camera. `gain` multiplies them, but not the references."""
    validate_grid_inputs(latents, scene, cameras, reference_count)
    reference_indices = [choose_references(scene, camera, reference_count) for camera in cameras]
    return denoise_tiles(denoiser, latents * gain, scene, reference_indices, progress)


def denoise_tiles(
    denoiser: Denoiser,
    latents: Tensor,
    scene: Scene,
    reference_indices: list[list[int]],
    progress: Progress = ignore_progress,
) -> Tensor:
    """Denoise each latent in a grid with the input latents at its `reference_indices`. Return the top-left tiles."""

    def make_frame_grid(index: int) -> Tensor:
        return make_grid([latents[index], *get_reference_tiles(scene, reference_indices[index], latents)])

    refined = torch.empty_like(latents)
    height, width = latents.shape[-2:]
    batches = [
        batch.tolist()
        for batch in torch.arange(len(latents)).split(max(denoiser.get_batch_size(make_frame_grid(0)), 1))
    ]
    progress(0, len(latents))
    memory_hint = f"`references`, {RENDER_MEMORY_SETTINGS}"
    for batch, grids in run_with_oom_retry(
        batches, lambda indices: denoiser(torch.stack(list(map(make_frame_grid, indices)))), memory_hint
    ):
        refined[batch] = grids[..., :height, :width]
        progress(batch[-1] + 1, len(latents))
    if not refined.isfinite().all():
        raise SplatentError("The refiner's output contains NaN or infinite values. Load it with weight_dtype fp32.")
    return refined


def require_sd_latents(scene: Scene) -> None:
    """Reject a scene from another 4-channel VAE. SDXL's latents have the same shape but a different latent space."""
    probe = scene.encoding.vae.probe
    if probe.shape == (4, 8, 8):
        actual, expected = F.avg_pool2d(probe, 4).flatten(), torch.tensor(_SD_PROBE_MEANS)
        if (actual - expected).norm() > 0.25 * expected.norm():
            raise SplatentError(
                "Grid Refine needs Stable Diffusion 1 or 2's VAE, but the scene has another, such as SDXL's. "
                "Connect that VAE to Encode Latents."
            )


def validate_grid_inputs(latents: Tensor, scene: Scene, cameras: Cameras, reference_count: int) -> None:
    if reference_count not in GRID_LAYOUTS:
        raise SplatentError(f"Grid Refine takes 0, 1, 3 or 5 references, not {reference_count}.")
    vae = scene.encoding.vae
    if latents.ndim != 4 or latents.shape[1] != 4:
        raise SplatentError(f"The LATENT has {latents.shape[1]} channels, but Grid Refine needs the SD VAE's 4.")
    if (vae.channels, vae.ratio) != (4, 8):
        raise SplatentError(f"The scene's latents have {vae}, but Grid Refine needs the SD VAE's 4 at 1/8.")
    if len(latents) != len(cameras):
        raise SplatentError(f"The LATENT has {len(latents)} frames, but there are {len(cameras)} cameras.")
    width, height = cameras.size
    if latents.shape[-2:] != (height // 8, width // 8):
        latent_image_size = f"{latents.shape[-1] * 8}×{latents.shape[-2] * 8}"
        raise SplatentError(f"The LATENT is of {latent_image_size} px images, but the cameras are {width}×{height} px.")
    if not latents.isfinite().all():
        raise SplatentError("The LATENT contains NaN or infinite values.")
