"""Loads unposed photos, videos and image batches as `Views`, with cameras estimated by structure from motion."""

from torch import Tensor

from ...errors import SplatentError
from ...media.black_bars import find_content_box
from ...media.video import Clip
from ...progress import Progress, map_progress_range
from ...system.allowed_roots import AllowedRoots
from ...views import Views
from ..captures.discovery import CombinedCapture
from ..captures.finder import ImageFinder
from .frames import BATCH_LABEL, convert_to_grey, open_batch, open_clip
from .photos import convert_batch_to_photos, read_photos
from .solving import solve_views


def require_no_time_range(start_time: float, end_time: float, label: str) -> None:
    if start_time or end_time:
        raise SplatentError(f"`start_time` and `end_time` trim one video, which {label} is not. Set both to 0.")


def estimate_video_views(clip: Clip, max_side: int, max_views: int, allowed: AllowedRoots, progress: Progress) -> Views:
    source = open_clip(clip, map_progress_range(progress, 0, 0.02))
    return solve_views([source], [], clip.label, max_side, max_views, allowed, map_progress_range(progress, 0.02, 1))


def estimate_photo_views(finder: ImageFinder, max_side: int, max_views: int, progress: Progress) -> Views:
    photos = read_photos(finder, max_side, max_views, map_progress_range(progress, 0, 0.03))
    progress = map_progress_range(progress, 0.03, 1)
    return solve_views([], photos, str(finder.directory), max_side, max_views, finder.allowed, progress)


def estimate_combined_views(
    capture: CombinedCapture, max_side: int, max_views: int, allowed: AllowedRoots, progress: Progress
) -> Views:
    """Solve several clips, or clips and photos, in one world space."""
    sources, photos = [], []
    for index, path in enumerate(capture.videos):
        name, step = path.relative_to(capture.directory).as_posix(), 0.02 / len(capture.videos)
        clip_progress = map_progress_range(progress, index * step, (index + 1) * step)
        sources.append(open_clip(Clip(allowed.check_path(path), name), clip_progress)._replace(name_prefix=f"{name}/"))
    if capture.photo_directory:
        finder = ImageFinder(capture.photo_directory, allowed, max_side)
        photos = read_photos(finder, max_side, max_views, map_progress_range(progress, 0.02, 0.05))
    progress = map_progress_range(progress, 0.05, 1)
    return solve_views(sources, photos, str(capture.directory), max_side, max_views, allowed, progress)


def estimate_batch_views(
    images: Tensor, max_side: int, max_views: int, allowed: AllowedRoots, progress: Progress
) -> Views:
    """`images` is (N, H, W, C) in 0..1. Consecutive RGB frames are solved as a video, and anything else as photos."""
    if images.shape[3] == 3:
        box = find_content_box(convert_to_grey((255 * image.float().clamp(0, 1)).byte()) for image in images)
        images = images[:, *box.get_slices(*images.shape[1:3])]
    if source := open_batch(images):
        return solve_views([source], [], BATCH_LABEL, max_side, max_views, allowed, progress)
    photos = convert_batch_to_photos(images, max_side, max_views)
    return solve_views([], photos, BATCH_LABEL, max_side, max_views, allowed, progress)
