"""Renders and scores test views."""

from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..cameras import Cameras
from ..frames import Frame
from ..ops.images import to_float, to_uint8
from ..progress import Progress, ignore_progress, track_progress
from ..refine.renderer import Renderer
from ..views import Views
from .consistency import compute_reprojection_error
from .masked import score_valid_pixels
from .metrics import Scorer, Scores
from .sheet import draw_comparison_sheet
from .spectrum import compute_power_spectrum

_MAX_SHEET_ROW_COUNT = 12


@dataclass(frozen=True, eq=False)
class ViewResult:
    name: str
    photo: Tensor
    """(H, W, 3) uint8 ground truth. Masked pixels are copied from the render."""
    image: Tensor
    """(H, W, 3) uint8 render."""
    scores: Scores
    round_trip: Scores | None = None
    """The scores of the photo after encoding and decoding, which show the VAE's own error."""
    spectra: dict[str, Tensor] = field(default_factory=dict)
    """Radial power spectra of the "true", "splatted" and "refined" latents, where they exist."""


@dataclass(frozen=True, eq=False)
class Evaluation:
    views: list[ViewResult]
    reprojection_error: float | None
    """The mean over consecutive test views that have co-visible pixels."""
    fid: float | None = None

    @property
    def mean(self) -> Scores:
        return Scores.from_mean([view.scores for view in self.views])

    @property
    def mean_round_trip(self) -> Scores | None:
        scores = [view.round_trip for view in self.views if view.round_trip]
        return Scores.from_mean(scores) if scores else None

    @property
    def spectra(self) -> dict[str, Tensor]:
        labels = self.views[0].spectra
        return {label: torch.stack([view.spectra[label] for view in self.views]).nanmean(0) for label in labels}

    def as_json(self) -> dict[str, Any]:
        def serialize_scores(scores: Scores, round_trip: Scores | None) -> dict[str, Any]:
            return asdict(scores) | {"vae_round_trip": asdict(round_trip) if round_trip else None}

        return {
            "views": [{"name": view.name} | serialize_scores(view.scores, view.round_trip) for view in self.views],
            "mean": serialize_scores(self.mean, self.mean_round_trip),
            "reprojection_error": self.reprojection_error,
            "fid": self.fid,
        }

    def as_text(self) -> str:
        rows = [(view.name, view.scores, view.round_trip) for view in self.views]
        rows.append(("mean", self.mean, self.mean_round_trip))
        width, heading = max(len(name) for name, _, _ in rows), "  PSNR   SSIM  LPIPS"
        lines = [f"{'view':{width}} {heading}" + (f"   VAE alone: {heading}" if self.mean_round_trip else "")]
        lines += [
            f"{name:{width}} {scores}" + (f"{'':14}{round_trip}" if round_trip else "")
            for name, scores, round_trip in rows
        ]
        summary = {"cross-view reprojection error": self.reprojection_error, "FID": self.fid}
        return "\n".join(lines + [f"{label}: {value:.4f}" for label, value in summary.items() if value is not None])

    def draw_comparison_sheet(self) -> Tensor:
        """Return an (H, W, 3) uint8 grid of photo, render and error for evenly spaced test views."""
        rows = []
        for view in self.views[:: -(-len(self.views) // _MAX_SHEET_ROW_COUNT)]:
            error = to_uint8(4 * (to_float(view.image) - to_float(view.photo)).abs())
            caption = f"{view.scores.psnr:.2f} dB" + (f", LPIPS {view.scores.lpips:.3f}" if view.scores.lpips else "")
            rows.append([(view.name, view.photo), (caption, view.image), ("error x 4", error)])
        return draw_comparison_sheet(rows)


def evaluate_views(
    renderer: Renderer, test_views: Views, scorer: Scorer, progress: Progress = ignore_progress
) -> Evaluation:
    splatter, options = renderer.splatter, renderer.options
    vae, encoding = options.vae, splatter.scene.views.encoding
    test_views = test_views.crop_to_multiple(max(vae.ratio if vae else 1, encoding.vae.ratio if encoding else 1))
    frames = renderer.render_frames(test_views.cameras, lambda *_: progress(len(results), len(test_views)))
    results: list[ViewResult] = []
    errors: list[float | None] = []
    previous: tuple[Frame, Cameras] | None = None
    for index, frame in zip(track_progress(range(len(test_views)), progress), frames, strict=True):
        camera, photo, image = test_views.cameras[index], to_float(test_views.photos[index]), frame.output_image
        valid_mask = test_views.get_matte(index, photo.device)[1]
        scores = score_valid_pixels(scorer, image, photo, valid_mask)
        result = ViewResult(camera.names[0], to_uint8(image.cpu().lerp(photo, valid_mask)), to_uint8(image), scores)
        if vae is not None and frame.latent is not None:
            latents = {"true": vae.encode(photo[None])[0]}
            if encoding is not None:
                latents["splatted"] = frame.latent if options.refine == "none" else splatter.render_latents(camera)[0]
            if options.refine != "none":
                latents["refined"] = frame.latent
            spectra = {label: compute_power_spectrum(latent) for label, latent in latents.items()}
            round_trip = score_valid_pixels(scorer, vae.decode(latents["true"][None])[0], photo, valid_mask)
            result = replace(result, round_trip=round_trip, spectra=spectra)
        results.append(result)
        current = replace(frame, image=image.to(frame.disparity.device)), splatter.to_local_cameras(camera)
        errors.append(compute_reprojection_error(*previous, *current) if previous else None)
        previous = current
    valid_errors = [error for error in errors if error is not None]
    return Evaluation(results, fmean(valid_errors) if valid_errors else None)
