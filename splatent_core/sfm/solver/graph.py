"""The match graph: keypoints per image and matches per image pair, from tracks or descriptors."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

from ..workload import MAX_UPSAMPLED_PIXELS, PAIR_MATCHING_COST, estimate_feature_cost
from .clips import Clip
from .features import (
    MIN_MATCH_COUNT,
    FeatureOptions,
    Features,
    ImagePair,
    Matches,
    extract_features,
    find_verified_matches,
)
from .progress import ProgressStage

_INITIAL_FOCAL_RATIO = 1.0
"""The mapper's initial focal length, as a multiple of the longer side."""
_TRACK_PAIR_OFFSETS = (1, 2, 4, 7)
"""Images with at least this many pixels have enough features without upsampling."""


class MatchGraph:
    """Image indices start at 0. COLMAP's image ID is the index plus 1."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.names: list[str] = job["names"]
        self._sizes: list[list[int]] = job["sizes"]
        self._models: list[str] = job["models"]
        self.durations: list[float] = job["durations"]
        self.assign_cameras(job["lenses"])
        self.points = [np.zeros((0, 2)) for _ in self.names]
        self.track_ids = [np.zeros(0, np.int64) for _ in self.names]
        """Per image, the track IDs of its leading `points`. Descriptor keypoints are appended after those."""
        self.matches: dict[ImagePair, Matches] = {}
        self._features: dict[tuple[int, FeatureOptions], tuple[int, Features]] = {}
        self._feature_cache: dict[tuple[int, FeatureOptions], Features] = {}
        self._attempted_pairs: set[tuple[ImagePair, FeatureOptions]] = set()

    def assign_cameras(self, camera_indices: list[int]) -> None:
        """`camera_indices` has one entry per image. Images with equal entries share intrinsics."""
        self.camera_indices = camera_indices
        self.cameras = {
            index: pycolmap.Camera.create_from_model_name(
                index + 1,
                model,
                _INITIAL_FOCAL_RATIO * max(size),
                *size,
            )
            for index, size, model in zip(camera_indices, self._sizes, self._models, strict=True)
        }

    def __len__(self) -> int:
        return len(self.names)

    def get_camera(self, image: int) -> pycolmap.Camera:
        return self.cameras[self.camera_indices[image]]

    def add_tracks(self, clips: list[Clip]) -> None:
        for images, keyframes, tracks in clips:
            assert tracks is not None
            for image, keyframe in zip(images, keyframes, strict=True):
                self.track_ids[image], self.points[image] = (
                    tracks.track_ids[keyframe],
                    tracks.points[keyframe].astype(float),
                )
        for pair in ((first, first + step) for step in _TRACK_PAIR_OFFSETS for first in range(len(self) - step)):
            self._add_matches(pair, self.match_tracks(*pair))

    def match_tracks(self, first: int, second: int) -> Matches:
        indices = np.intersect1d(self.track_ids[first], self.track_ids[second], True, return_indices=True)[1:]
        return np.stack(indices, 1).astype(np.uint32)

    def add_descriptor_matches(self, pairs: Iterable[ImagePair], options: FeatureOptions, stage: ProgressStage) -> bool:
        """Match the pairs that were not yet attempted with `options`. Return whether any pair gained matches."""
        new_pairs = sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})
        new_pairs = [pair for pair in new_pairs if (pair, options) not in self._attempted_pairs]
        self._attempted_pairs |= {(pair, options) for pair in new_pairs}
        cost = PAIR_MATCHING_COST * len(new_pairs) * options.max_count / 2048
        self.add_features(sorted({image for pair in new_pairs for image in pair}), options, stage.create_substage(cost))
        has_matches = False
        for pair in stage.create_substage(label="Matching images").track_progress(new_pairs, cost):
            (first_start, first), (second_start, second) = (self._features[image, options] for image in pair)
            matches = find_verified_matches(first, second, tuple(map(self.get_camera, pair)))
            has_matches |= self._add_matches(pair, matches + np.array([first_start, second_start], np.uint32))
        return has_matches

    def add_features(self, images: Sequence[int], options: FeatureOptions, stage: ProgressStage) -> list[Features]:
        """Return the images' features. On first use, extract them and append their keypoints to `points`."""
        missing = [image for image in dict.fromkeys(images) if (image, options) not in self._features]
        for image, features in zip(missing, self.compute_features(missing, options, stage), strict=True):
            self._features[image, options] = len(self.points[image]), features
            self.points[image] = np.concatenate([self.points[image], features.points])
        return [self._features[image, options][1] for image in images]

    def compute_features(self, images: list[int], options: FeatureOptions, stage: ProgressStage) -> list[Features]:
        """Return the images' features, without adding keypoints to `points`."""
        missing = [image for image in images if (image, options) not in self._feature_cache]
        for is_small in (True, False):
            batch = [image for image in missing if (np.prod(self._sizes[image]) < MAX_UPSAMPLED_PIXELS) == is_small]
            batch_options = options._replace(upsample=options.upsample and is_small)
            cost = estimate_feature_cost([self._sizes[image] for image in batch], options.affine)
            features = extract_features([self.names[image] for image in batch], batch_options, stage, cost)
            self._feature_cache |= {(image, options): entry for image, entry in zip(batch, features, strict=True)}
        return [self._feature_cache[image, options] for image in images]

    def _add_matches(self, pair: ImagePair, matches: Matches) -> bool:
        if len(matches) >= MIN_MATCH_COUNT:
            self.matches[pair] = np.concatenate([self.matches.get(pair, matches[:0]), matches])
        return len(matches) >= MIN_MATCH_COUNT

    def write_database(self, file: Path) -> None:
        """Write a COLMAP database. Track matches are not geometrically verified, because the mapper drops outliers."""
        file.unlink(missing_ok=True)
        with pycolmap.Database.open(file) as database, pycolmap.DatabaseTransaction(database):
            for camera in self.cameras.values():
                rig = pycolmap.Rig(rig_id=camera.camera_id)
                rig.add_ref_sensor(camera.sensor_id)
                database.write_camera(camera, True)
                database.write_rig(rig, True)
            for index, name in enumerate(self.names):
                image = pycolmap.Image(name=name, camera_id=self.get_camera(index).camera_id, image_id=index + 1)
                frame = pycolmap.Frame(frame_id=index + 1, rig_id=image.camera_id)
                frame.add_data_id(image.data_id)
                database.write_image(image, True)
                database.write_frame(frame, True)
                database.write_keypoints(index + 1, self.points[index].astype(np.float32))
            for (first, second), matches in sorted(self.matches.items()):
                configuration = pycolmap.TwoViewGeometryConfiguration.UNCALIBRATED
                geometry = pycolmap.TwoViewGeometry(config=configuration, inlier_matches=matches)
                database.write_two_view_geometry(first + 1, second + 1, geometry)
