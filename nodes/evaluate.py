"""Evaluate: fits a scene to the training views and scores it on the held-out views."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy import model_management
from comfy_api.latest import io

from ..splatent_core.errors import SplatentError
from ..splatent_core.fit.fitting import fit
from ..splatent_core.measure.evaluation import evaluate_views
from ..splatent_core.measure.holdout import DEFAULT_HOLDOUT_COUNTS, split_views
from ..splatent_core.measure.metrics import Scorer
from ..splatent_core.progress import map_progress_range, run_cancellable
from ..splatent_core.refine.renderer import REFINE_MODES, Renderer, RenderOptions
from ..splatent_core.splat import Splatter
from ..splatent_core.views import Views
from .frontend import with_node_reporting
from .runtime import ComfyVae, create_node_progress, prepare_node_backend
from .sockets import CATEGORY, ViewsIO, create_fit_inputs
from .unet import ComfyDenoiser


class Evaluate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentEvaluate",
            display_name="Evaluate",
            category=f"{CATEGORY}/scene",
            search_aliases=["psnr", "lpips", "benchmark"],
            description="Holds some views out, fits the rest, and scores the results against the held-out photos. "
            "The first run downloads VGG (550 MB) to models/splatent.",
            inputs=[
                ViewsIO.Input("views", tooltip="One whole capture, from Load Views."),
                io.Combo.Input(
                    "holdout",
                    list(DEFAULT_HOLDOUT_COUNTS),
                    tooltip="every tests on each Nth view. farthest, the paper's, keeps N spread-out inputs and tests "
                    "on the rest.",
                ),
                io.Int.Input(
                    "count", default=DEFAULT_HOLDOUT_COUNTS["every"], min=2, max=10_000, tooltip="The N of `holdout`."
                ),
                io.Combo.Input(
                    "refine", list(REFINE_MODES), tooltip="grid also needs `vae`, `model` and `conditioning`."
                ),
                *create_fit_inputs(),
                io.Vae.Input(
                    "vae", optional=True, tooltip="Scores decoded latents. Without it, the images before the VAE."
                ),
                io.Model.Input("model", optional=True, tooltip="From Load Refiner, for grid."),
                io.Conditioning.Input("conditioning", optional=True, tooltip="As for Grid Refine."),
            ],
            outputs=[
                io.Image.Output(display_name="sheet", tooltip="Photo, result and error of up to 12 test views."),
                io.String.Output(display_name="report", tooltip="PSNR, SSIM and LPIPS of each view, and their means."),
            ],
        )

    @classmethod
    @with_node_reporting
    def execute(
        cls,
        views: Views,
        holdout: str,
        count: int,
        refine: str,
        preset: str,
        seed: int,
        vae: Any = None,
        model: Any = None,
        conditioning: Any = None,
    ) -> io.NodeOutput:
        if refine == "grid" and (vae is None or model is None or conditioning is None):
            raise SplatentError("To evaluate Grid Refine, connect `vae`, `model` and `conditioning`.")
        denoiser = ComfyDenoiser(model, conditioning) if refine == "grid" else None
        options = RenderOptions(refine, None if vae is None else ComfyVae(vae), denoiser, decode=True)
        progress = create_node_progress()
        training_views, test_views = split_views(views, holdout, count)
        backend = prepare_node_backend(progress)
        device, download_directory = model_management.get_torch_device(), Path(folder_paths.models_dir, "splatent")
        scorer = run_cancellable(lambda: Scorer(device, download_directory), progress)
        if options.vae is not None and training_views.encoding is None and (refine != "reference" or preset == "paper"):
            training_views = training_views.encode_latents(options.vae, map_progress_range(progress, 0, 0.2))
        scene = fit(training_views, backend, preset, seed, map_progress_range(progress, 0.2, 0.6))
        renderer = Renderer(Splatter(scene, backend), options)
        result = evaluate_views(renderer, test_views, scorer, map_progress_range(progress, 0.6, 1))
        return io.NodeOutput(result.draw_comparison_sheet()[None] / 255, result.as_text())
