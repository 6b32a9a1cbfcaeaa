"""Pyramidal Lucas-Kanade (KLT) tracking of corners through a video, with keyframe selection."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from ..raster.cpu.simd.vector import SIMD_WIDTH
from ..raster.cpu.threads import launch_kernel
from . import tracking_kernels
from .patch_alignment import PatchAligner

_MAX_POINT_COUNT, _CELL_SIZE, _MIN_CORNER_DISTANCE = 700, 8, 6
_MIN_RESPONSE, _MIN_RELATIVE_RESPONSE = 0.2, 0.002
"""Corner response thresholds: in squared grey levels per pixel, and relative to the frame's maximum."""
_MAX_ROUND_TRIP_ERROR, _MAX_RESIDUAL = 0.3, 1.5
"""In pixels: limits on the forward-backward error, and on the photometric residual expressed as a displacement."""
_KEYFRAME_LOST_RATIO, _KEYFRAME_MOTION, _KEYFRAME_INTERVAL, _STATIC_MOTION = 0.3, 0.05, 12, 0.005
"""Keyframe triggers, measured from the last keyframe: the fraction of tracks lost, the median displacement as a
fraction of the longer side, and the number of frames. The last applies only to displacements above `_STATIC_MOTION`."""
_BLURRED_KEYFRAME_SCORE, _MIN_RELATIVE_SHARPNESS = 1.4, 0.85
"""A frame whose sharpness relative to the moving average is below `_MIN_RELATIVE_SHARPNESS` is blurred. It needs a
keyframe score of `_BLURRED_KEYFRAME_SCORE` instead of 1."""
_BREAK_LOST_RATIO = 0.5
"""If more than this fraction of the tracks is lost between two frames, both become keyframes."""
_MIN_SURVIVING_RATIO = 0.1
"""If a smaller fraction of the tracks survives, all of them end. At a cut, survivors have jumped to a repeated
texture."""


MaskReader = Callable[[], NDArray[np.bool_]]
"""Returns the (H, W) pixels in which tracks may start."""


@dataclass(eq=False)
class TrackedFrame:
    track_ids: NDArray[np.int64]
    """(N,) track ID of each point, ascending."""
    points: NDArray[np.float32]
    """(N, 2), with pixel centres at +0.5."""
    tracked_ratio: float = 0.0
    """The fraction of the previous frame's points that were tracked into this frame."""
    is_keyframe: bool = False


class Tracker:
    def __init__(self, height: int, width: int) -> None:
        self.frames: list[TrackedFrame] = []
        levels = max(round(np.log2(max(height, width) / 40)), 0) + 1
        shape = levels, height + 2 * tracking_kernels.BORDER + 2, width + 2 * tracking_kernels.BORDER + 2
        self._previous_pyramid, self._current_pyramid = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.size, self._track_count, self._last_keyframe, self._mean_sharpness = (width, height), 0, 0, 0.0
        self._motion, self._aligner = np.zeros(2, np.float32), PatchAligner()
        self._read_mask: MaskReader | None = None

    def add_frame(self, grey: NDArray[np.uint8], read_mask: MaskReader | None = None) -> None:
        """Track into an (H, W) image and append the result to `frames`. May also make the previous frame a keyframe."""
        self._previous_pyramid, self._current_pyramid = self._current_pyramid, self._previous_pyramid
        read_previous_mask, self._read_mask = self._read_mask, read_mask
        tracking_kernels.build_pyramid(grey, self._current_pyramid)
        sharpness = float(np.square(np.diff(grey[::8].astype(np.float32), 2)).mean())
        is_sharp = sharpness >= _MIN_RELATIVE_SHARPNESS * self._mean_sharpness
        self._mean_sharpness = 0.7 * self._mean_sharpness + 0.3 * sharpness
        if not self.frames:
            self.frames.append(TrackedFrame(np.zeros(0, np.int64), np.zeros((0, 2), np.float32)))
            self._mark_keyframe(self._current_pyramid, read_mask)
            return
        previous, frame = self.frames[-1], self._track_points()
        if not previous.is_keyframe and len(previous.track_ids) and frame.tracked_ratio < 1 - _BREAK_LOST_RATIO:
            self._mark_keyframe(self._previous_pyramid, read_previous_mask)
            frame = self._track_points()
        self.frames.append(frame)
        if self._compute_keyframe_score(frame) >= (1 if is_sharp else _BLURRED_KEYFRAME_SCORE):
            self._mark_keyframe(self._current_pyramid, read_mask)

    def _track_points(self) -> TrackedFrame:
        """Track the previous frame's points into the current pyramid.

        The initial guess is the previous median motion. If that is large, lost points are retried from zero motion.
        """
        previous = self.frames[-1]
        # Columns: x, y, photometric residual, forward-backward error.
        tracked, lost = np.empty((len(previous.points), 4), np.float32), np.arange(len(previous.points))
        for guess in [self._motion, 0 * self._motion][: 1 + (np.abs(self._motion).max() > 4)]:
            points, results = previous.points[lost], tracked[lost]
            task_count, guesses = -(-len(lost) // tracking_kernels.POINTS_PER_TASK), np.tile(guess, (len(lost), 1))
            launch_kernel(
                tracking_kernels.track_points,
                task_count,
                self._previous_pyramid,
                self._current_pyramid,
                self.size,
                points,
                guesses,
                results,
            )
            tracked[lost] = results
            lost = lost[~((results[:, 3] < _MAX_ROUND_TRIP_ERROR) & (results[:, 2] < _MAX_RESIDUAL))]
        kept = np.setdiff1d(np.arange(len(tracked)), lost, assume_unique=True)
        kept = kept if len(kept) >= _MIN_SURVIVING_RATIO * len(tracked) else kept[:0]
        self._motion = np.median(tracked[kept, :2] - previous.points[kept], 0) if len(kept) else 0 * self._motion
        return TrackedFrame(previous.track_ids[kept], tracked[kept, :2], len(kept) / max(len(tracked), 1))

    def _compute_keyframe_score(self, frame: TrackedFrame) -> float:
        """The largest keyframe trigger relative to its threshold. At 1 or more, a sharp frame becomes a keyframe."""
        keyframe, interval = self.frames[self._last_keyframe], len(self.frames) - 1 - self._last_keyframe
        if not len(frame.track_ids):
            return np.inf if len(keyframe.track_ids) else interval / _KEYFRAME_INTERVAL
        displacements = frame.points - keyframe.points[np.searchsorted(keyframe.track_ids, frame.track_ids)]
        motion = float(np.median(np.hypot(*displacements.T))) / max(self.size)
        lost_ratio = 1 - len(frame.track_ids) / len(keyframe.track_ids)
        return max(
            lost_ratio / _KEYFRAME_LOST_RATIO,
            motion / _KEYFRAME_MOTION,
            min(interval / _KEYFRAME_INTERVAL, motion / _STATIC_MOTION, 1),
        )

    def _mark_keyframe(self, pyramid: NDArray[np.float32], read_mask: MaskReader | None) -> None:
        """Make the last frame a keyframe: start tracks at corners far from existing points, and correct drift."""
        frame, self._last_keyframe = self.frames[-1], len(self.frames) - 1
        corners = _detect_corners(pyramid, *self.size)
        if read_mask:
            corners = corners[read_mask()[tuple(corners[:, ::-1].astype(int).T)]]
        if len(frame.points):
            corners = corners[KDTree(frame.points).query(corners)[0] > _MIN_CORNER_DISTANCE]
        corners = corners[: max(_MAX_POINT_COUNT - len(frame.points), 0)]
        frame.track_ids = np.concatenate([frame.track_ids, self._track_count + np.arange(len(corners))])
        grey = pyramid[0, tracking_kernels.BORDER :, tracking_kernels.BORDER :][: self.size[1], : self.size[0]]
        frame.points = self._aligner.align_points(grey, frame.track_ids, np.concatenate([frame.points, corners]))
        frame.is_keyframe = True
        self._track_count += len(corners)


def _detect_corners(pyramid: NDArray[np.float32], width: int, height: int) -> NDArray[np.float32]:
    """Return (N, 2) corners by descending response: each grid cell's maximum, after non-maximum suppression."""
    responses = np.empty((height, width + -width % SIMD_WIDTH), np.float32)
    tracking_kernels.compute_corner_responses(pyramid, responses)
    rows, columns = (max(side // _CELL_SIZE - 2, 0) for side in (height, width))
    inner = responses[_CELL_SIZE : (rows + 1) * _CELL_SIZE, _CELL_SIZE : (columns + 1) * _CELL_SIZE].reshape(
        rows, _CELL_SIZE, columns, _CELL_SIZE
    )
    cells = inner.swapaxes(1, 2).reshape(-1, _CELL_SIZE * _CELL_SIZE)
    row, column = np.divmod(np.arange(len(cells)), columns or 1)
    y_offset, x_offset = np.divmod(cells.argmax(1), _CELL_SIZE)
    points = np.stack([(column + 1) * _CELL_SIZE + x_offset, (row + 1) * _CELL_SIZE + y_offset], 1) + 0.5
    peaks = cells.max(1)
    order = np.argsort(-peaks, kind="stable")
    points = points[order[peaks[order] > max(_MIN_RESPONSE, _MIN_RELATIVE_RESPONSE * float(peaks.max(initial=0)))]]
    suppressed = KDTree(points).query_pairs(_MIN_CORNER_DISTANCE, output_type="ndarray")[:, 1]
    return np.delete(points, suppressed, 0).astype(np.float32)
