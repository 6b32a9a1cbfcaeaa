"""Estimates the poses of the frames between keyframes from their 2D-3D correspondences."""

import numpy as np
import pycolmap

from ..workload import LOCALIZATION_COST
from .clips import Clip
from .graph import MatchGraph
from .mapping import Model, get_focal_length, get_observations, list_registered_images
from .progress import ProgressStage

_MIN_POINT_COUNT, _MAX_POINT_COUNT = 15, 150


def estimate_frame_cameras(model: Model, graph: MatchGraph, clip: Clip, stage: ProgressStage) -> dict[int, list[float]]:
    """Map each frame index to 13 values: the focal length, then the 3×4 world_to_camera matrix in row-major order.

    Each pose is refined from the previous frame's, against the 3D points of the preceding keyframe. Focal lengths are
    interpolated between keyframes. Without tracks, only keyframes are returned.
    """
    images, keyframes, tracks = clip
    cameras, registered = {}, set(list_registered_images(model)).intersection(images)
    ends = [*keyframes[1:], len(tracks.track_ids)] if tracks else [keyframe + 1 for keyframe in keyframes]
    for image in stage.track_progress(sorted(registered), LOCALIZATION_COST * ends[-1]):
        keyframe, start, end = model.image(image + 1), keyframes[image - images.start], ends[image - images.start]
        indices, _, points = get_observations(model, image)
        is_tracked, pose = indices < len(graph.track_ids[image]), keyframe.cam_from_world()
        track_ids, points = graph.track_ids[image][indices[is_tracked]], pose.inverse() * points[is_tracked]
        camera = pycolmap.Camera(**keyframe.camera.todict())
        next_keyframe = model.image(image + 1 + (image + 1 in registered))
        for frame in range(start, end):
            if tracks and frame > start:
                _, pixel_indices, point_indices = np.intersect1d(
                    tracks.track_ids[frame], track_ids, True, return_indices=True
                )
                if len(pixel_indices) < _MIN_POINT_COUNT:
                    break
                weight = (frame - start) / (end - start)
                subset = slice(None, None, -(-len(pixel_indices) // _MAX_POINT_COUNT))
                if not camera.is_spherical():
                    start_focal, end_focal = keyframe.camera.focal_length, next_keyframe.camera.focal_length
                    camera.focal_length = (1 - weight) * start_focal + weight * end_focal
                pixels = tracks.points[frame][pixel_indices[subset]].astype(np.float64)
                result = pycolmap.refine_absolute_pose(
                    pose, pixels, points[point_indices[subset]], np.ones(len(pixels), bool), camera
                )
                if result is None:
                    break
                pose = result["cam_from_world"]
            cameras[frame] = [get_focal_length(camera), *pose.matrix().ravel()]
    return cameras
