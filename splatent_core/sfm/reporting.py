"""Converts the solver's report to an error, or to a log message that lists the unregistered images."""

import logging
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from ..errors import SplatentError
from .runner import PANORAMA_MODEL

_MOTION_ADVICE = "Walk around a subject that keeps still."
_OVERLAP_ADVICE = (
    "Walk slowly, and let each image overlap most of the previous one. For images that are far apart, use "
    "Depth Anything 3, as the few_photos template does."
)
_ERROR_MESSAGES = {
    "still": f"The camera of {{}} never moves, so depth cannot be estimated. {_MOTION_ADVICE}",
    "turning": f"The camera of {{}} never moves and only rotates, so depth cannot be estimated. {_MOTION_ADVICE}",
    "flat": f"{{}} pans or zooms over a flat image, which has no parallax. {_MOTION_ADVICE}",
    "inconsistent": "{} does not show one static scene through a fisheye or perspective lens. It may be warped or "
    "heavily stabilised, or too much of it may move. Film a subject that keeps still.",
}
_TURNTABLE_NOTE = "The background never moves, so it is removed and the rest is solved as an object on a turntable."
_TURNTABLE_ADVICE = "The object must be rigid and textured, and turn by less than 15° from one image to the next."
_DROP_REASONS = {
    "": "no matches with other images",
    "weak": "too few reliable points",
    "jumps": "outlier camera position",
}
_MAX_LISTED_RANGES = 4
_MIN_REGISTERED_RATIO = 0.2
"""Of the sequences that have a registered image: the fraction of either their images or their duration."""


class ImageSequence(NamedTuple):
    """Consecutive images of a job: the keyframes of one clip, or all photos."""

    label: str
    images: range
    format_image: Callable[[int], str]
    """Describes an image, given its index within the sequence."""
    is_turntable: bool


def check_report(report: dict[str, Any], label: str, noun: str, sequences: list[ImageSequence]) -> None:
    """Raise `SplatentError` if the solve failed or registered too few images. Otherwise, log a summary.

    `label` names the source and `noun` its images.
    """
    is_turntable = any(sequence.is_turntable for sequence in sequences)
    if error_code := report.get("refusal"):
        raise SplatentError(" ".join([_ERROR_MESSAGES[error_code].format(label), *[_TURNTABLE_NOTE] * is_turntable]))
    registered, total = set(report["placed"]), len(report["names"])
    advice = _TURNTABLE_ADVICE if is_turntable else _OVERLAP_ADVICE
    connected = [sequence for sequence in sequences if registered.intersection(sequence.images)]
    connected_images = [image for sequence in connected for image in sequence.images]
    registered_ratio = max(
        sum(weights[image] for image in registered) / (sum(weights[image] for image in connected_images) or 1)
        for weights in (report["durations"], [1] * total)
    )
    if len(registered) < 3 or registered_ratio < _MIN_REGISTERED_RATIO:
        count = f"Only {len(registered)}" if registered else "None"
        failure = f"{count} of the {total} {noun} of {label} could be placed."
        raise SplatentError(" ".join([failure, *[_TURNTABLE_NOTE] * is_turntable, advice]))
    sentences = [f"placed {len(registered)} of {total} {noun}."]
    if unconnected := [sequence.label for sequence in sequences if sequence not in connected]:
        sentences.append(f"Not used, for lack of overlap with the rest: {', '.join(unconnected)}.")
    ranges = [text for sequence in connected for text in _describe_unregistered_ranges(report, sequence)]
    if ranges:
        suffix = f", and {len(ranges) - _MAX_LISTED_RANGES} more" * (len(ranges) > _MAX_LISTED_RANGES)
        sentences.append(f"Left out: {', '.join(ranges[:_MAX_LISTED_RANGES])}{suffix}.")
    sentences += ["The zoom changes, so each image has its own focal length."] * report.get("zooms", False)
    sentences += ["The lens is a fisheye, so the views are its undistorted centre."] * report.get("fisheye", False)
    sentences += ["The 360° images are cut into views around the horizon."] * (PANORAMA_MODEL in report["models"])
    sentences += [_TURNTABLE_NOTE] * is_turntable + [advice] * (len(registered) < 0.8 * total)
    logging.getLogger("splatent").warning("Splatent: %s", " ".join(sentences))


def _describe_unregistered_ranges(report: dict[str, Any], sequence: ImageSequence) -> list[str]:
    registered = set(report["placed"])
    reasons = [
        None if image in registered else _DROP_REASONS[report["dropped"].get(str(image), "")]
        for image in sequence.images
    ]
    runs = [(reason, list(run)) for reason, run in groupby(range(len(reasons)), reasons.__getitem__) if reason]
    return [f"{' to '.join(map(sequence.format_image, sorted({run[0], run[-1]})))} ({reason})" for reason, run in runs]
