"""The captured photo that is nearest to a camera, as a reference for an image-edit model."""

from torch import Tensor

from ..cameras import Cameras, compute_pose_distances
from ..errors import SplatentError
from ..formats.photo_batch import stack_photos
from ..redaction import redact_photo
from ..scene import Scene


def select_nearest_photos(scene: Scene, cameras: Cameras) -> Tensor:
    """Return the (N, H, W, 3) photos in 0..1 with the least pose distance to `cameras`. Masked pixels are inpainted.

    A video's extra frames are candidates. Views that an edit added are not, because they may be generated.
    """
    if not scene.has_photos:
        raise SplatentError("This scene has no photos. Connect `views` to Scene from Splat.")
    views = scene.views.merge_extra_views()
    distances = compute_pose_distances(*map(scene.space.to_local_cameras, (cameras, views.captured_cameras)))
    captured_indices = views.captured_indices
    indices = [captured_indices[index] for index in distances.argmin(1).tolist()]
    photos = {index: views.photos[index] for index in indices}
    if views.mattes:
        photos = {index: redact_photo(photo, views.mattes[index][..., 1] < 255) for index, photo in photos.items()}
    return stack_photos([photos[index] for index in indices])
