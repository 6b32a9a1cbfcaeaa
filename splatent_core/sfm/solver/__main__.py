"""Entry point of the solver: registration, lens selection and validation."""

import json
import zlib  # noqa: F401 (pycolmap aborts if its own copy is loaded first)
from pathlib import Path
from typing import Any

import pycolmap

from ..workload import ADJUSTMENT_COST, LOCALIZATION_COST, LOOP_CLOSURE_COST
from .clips import Clip, read_clips
from .degeneracy import SolverError, detect_degenerate_motion
from .fisheye import fit_fisheye_model
from .graph import MatchGraph
from .localization import estimate_frame_cameras
from .loop_closure import close_loops
from .mapping import Model, get_focal_length, list_registered_images, run_bundle_adjustment
from .progress import ProgressStage
from .registration import register_clips, register_photos
from .validation import drop_unreliable_images, fit_zoom_model, is_consistent


def build_model(graph: MatchGraph, clips: list[Clip], report: dict[str, Any]) -> Model | None:
    """Solve the tracked `clips` and all other images. Sets `dropped`, `fisheye` and `zooms` in `report`."""
    graph.add_tracks(clips)
    has_photos = sum(len(clip.images) for clip in clips) < len(graph)
    if not has_photos and (error_code := detect_degenerate_motion(graph)):
        raise SolverError(error_code)
    localization_cost = LOCALIZATION_COST * max((clip.keyframes[-1] for clip in clips), default=0)
    later_cost, adjustment_cost = localization_cost + LOOP_CLOSURE_COST * len(graph), ADJUSTMENT_COST * len(graph)
    model = register_clips(graph, clips, adjustment_cost + later_cost) if clips else register_photos(graph)
    if model and clips:
        ProgressStage("Checking the lens", later_cost).report_progress(0, adjustment_cost)
        run_bundle_adjustment(model, 0.5, 10)
    is_valid = model is not None and is_consistent(model, graph)
    if fisheye_model := fit_fisheye_model(model, graph, bool(clips), is_valid, later_cost if clips else 0):
        model, report["fisheye"] = fisheye_model, True
    if model is None:
        return None
    if zoom_model := fit_zoom_model(model):
        model, report["zooms"] = zoom_model, True
    if clips:
        if not (is_valid if fisheye_model is zoom_model is None else is_consistent(model, graph)):
            raise SolverError("inconsistent")
        close_loops(model, graph, ProgressStage("Closing loops", localization_cost))
    report["dropped"] = drop_unreliable_images(model, [clip.images for clip in clips])
    return model


def _replace_panorama_cameras(model: Model) -> None:
    """Give panoramas a pinhole model, which the parent process's COLMAP reader supports."""
    for camera in model.cameras.values():
        if camera.is_spherical():
            parameters = [get_focal_length(camera), camera.width / 2, camera.height / 2]
            camera.model, camera.params = pycolmap.CameraModelId.SIMPLE_PINHOLE, parameters


def main() -> None:
    pycolmap.set_random_seed(0)
    pycolmap.logging.minloglevel = pycolmap.logging.ERROR
    pycolmap.logging.logtostderr = True  # The default writes log files to the system's temporary directory.
    job, report = json.loads(Path("job.json").read_bytes()), dict[str, Any]()
    graph, clips = MatchGraph(job), read_clips(job)
    try:
        model = build_model(graph, [clip for clip in clips if clip.tracks], report)
    except SolverError as error:
        model, report["refusal"] = None, str(error)
    report["placed"] = registered = list_registered_images(model)
    durations = [sum(graph.durations[image] for image in registered if image in clip.images) for clip in clips]
    Path("model").mkdir(exist_ok=True)
    if model:
        if any(durations):
            report["timeline"] = durations.index(max(durations))
            stage = ProgressStage("Localising all frames", 0)
            report["frames"] = estimate_frame_cameras(model, graph, clips[report["timeline"]], stage)
        _replace_panorama_cameras(model)
        model.write("model")
    Path("model/report.json").write_text(json.dumps(report))


main()
