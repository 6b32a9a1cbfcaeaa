"""The resolution, field of view and frame count of a camera path."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..cameras import Cameras, Size, compute_focal_length
from ..errors import SplatentError

MAX_FRAME_COUNT, MAX_SIDE, MAX_FOV = 10_000, 8192, 150
VIDEO_MODEL_PIXEL_COUNTS = {"none": 0, "Wan 480p": 832 * 480, "Wan 720p": 1280 * 720}
"""Pixels per frame. Wan requires sides that are multiples of 16, and 4n + 1 frames."""


def validate_frame_count(frame_count: int) -> None:
    if not 1 <= frame_count <= MAX_FRAME_COUNT:
        raise SplatentError(f"A path must have 1 to {MAX_FRAME_COUNT:,} frames, not {frame_count}.")


def scale_focal_length(cameras: Cameras, factor: float | Tensor) -> Cameras:
    """`factor` is a number, or (N, 1, 1) with one for each camera."""
    K = cameras.K.clone()
    K[:, :2, :2] *= factor
    return replace(cameras, K=K)


@dataclass(frozen=True)
class Framing:
    """Output resolution and field of view.

    A field that is 0 keeps the cameras' value. If only `width` or `height` is set, the aspect ratio is kept.
    """

    width: int = 0
    height: int = 0
    fov: float = 0
    """Degrees, across the shorter side."""
    video_model: str = "none"
    """A key of `VIDEO_MODEL_PIXEL_COUNTS`: the model whose resolution and frame count constraints apply."""

    def __post_init__(self) -> None:
        if not (0 <= min(self.width, self.height) <= max(self.width, self.height) <= MAX_SIDE):
            raise SplatentError(f"`width` and `height` must be 0 to {MAX_SIDE} px, not {self.width}×{self.height}.")
        if not 0 <= self.fov <= MAX_FOV:
            raise SplatentError(f"The field of view must be 0 to {MAX_FOV} degrees, not {self.fov}.")

    def count_excess_frames(self, frame_count: int) -> int:
        """Return the number of frames beyond the largest 4n + 1, or 0 if there is no video model."""
        return (frame_count - 1) % 4 if VIDEO_MODEL_PIXEL_COUNTS[self.video_model] else 0

    def reframe_cameras(self, cameras: Cameras) -> Cameras:
        """Return `cameras` with this resolution and field of view.

        If `fov` is 0, a new aspect ratio is a centre crop, so the result sees nothing outside the original frustum.
        """
        if self == Framing():
            return cameras
        return Cameras.concatenate(
            [self._reframe_batch(cameras[indices]) for indices in cameras.split_batches(len(cameras))]
        )

    def _compute_size(self, old_size: Size) -> Size:
        """Return the output (width, height), in multiples of 16 for a video model and of 8 otherwise."""
        pixel_count = VIDEO_MODEL_PIXEL_COUNTS[self.video_model]
        scale = max(self.width / old_size[0], self.height / old_size[1])
        scale = scale or (pixel_count / math.prod(old_size)) ** 0.5 or 1
        multiple = 16 if pixel_count else 8
        sides = (self.width or scale * old_size[0], self.height or scale * old_size[1])
        width, height = (multiple * max(round(side / multiple), 1) for side in sides)
        return width, height

    def _reframe_batch(self, cameras: Cameras) -> Cameras:
        """Reframe cameras that all have the same resolution."""
        (old_width, old_height), (width, height), K = cameras.size, self._compute_size(cameras.size), cameras.K.clone()
        K[:, :2, 2] -= K.new_tensor([old_width / 2, old_height / 2])
        K[:, :2] *= max(width / old_width, height / old_height)
        if self.fov:
            K[:, 0, 0] = K[:, 1, 1] = compute_focal_length(min(width, height), math.radians(self.fov))
            K[:, :2, 2] = 0
        K[:, :2, 2] += K.new_tensor([width / 2, height / 2])
        return replace(cameras, sizes=((width, height),) * len(cameras), K=K)
