"""The progress of the stages before and after the solver: tracking, writing photos and loading the views."""

from torch import Tensor

from ...progress import Progress, ignore_progress
from ...sfm import workload
from ...sfm.stages import StageReporter
from .frames import FrameSource
from .photos import UnposedPhoto


class SolveProgress:
    """Predicts the later stages' costs from the frames and keyframes that have been tracked so far."""

    def __init__(self, sources: list[FrameSource], photos: list[UnposedPhoto], progress: Progress) -> None:
        self.reporter, self._sources, self._progress = StageReporter(progress), sources, progress
        self._photo_sizes = [photo.pixels.shape[:2] for photo in photos]
        self._photo_file_cost = workload.estimate_photo_file_cost(self._photo_sizes)
        self._frame_count = self._keyframe_count = self._pixel_count = 0

    def count_keyframe(self) -> None:
        self._keyframe_count += 1

    def create_tracking_stage(self, source_index: int) -> Progress:
        """The callback must be called once for each frame. The clips that follow are assumed to be like the others."""
        frames = self._sources[source_index].iter_frames(ignore_progress)
        self._pixel_count = next((frame.pixel_count for _, _, frame in frames), 0)

        def report_progress(done: int, total: int, preview: Tensor | None = None) -> None:
            self._frame_count += 1
            scale = len(self._sources) / (source_index + max(done, 1) / max(total, done, 1))
            cost = workload.estimate_tracking_cost(self._frame_count, self._keyframe_count, self._pixel_count)
            later_cost = self._photo_file_cost + self.estimate_solver_cost(scale) + self.estimate_loading_cost(scale)
            self.reporter.report_stage("Tracking", cost, scale * cost, workload.STARTUP_COST + later_cost)

        return report_progress

    def create_photo_stage(self) -> Progress:
        later_cost = workload.STARTUP_COST + self.estimate_solver_cost() + self.estimate_loading_cost()
        return self.reporter.create_stage("Preparing images", self._photo_file_cost, later_cost)

    def create_loading_stage(self) -> Progress:
        """After a cache hit, this is the only stage."""
        if not self.reporter.has_started:
            return self._progress
        return self.reporter.create_stage("Loading views", self.estimate_loading_cost(), 0)

    def estimate_solver_cost(self, clip_scale: float = 1) -> float:
        """`clip_scale` is the ratio of all frames to the tracked ones."""
        clip_cost = workload.estimate_clip_solver_cost(self._frame_count, self._keyframe_count)
        return clip_scale * clip_cost + workload.estimate_photo_solver_cost(self._photo_sizes)

    def estimate_loading_cost(self, clip_scale: float = 1) -> float:
        clip_cost = workload.estimate_frame_loading_cost(self._frame_count, self._keyframe_count, self._pixel_count)
        return clip_scale * clip_cost + 2 * self._photo_file_cost
