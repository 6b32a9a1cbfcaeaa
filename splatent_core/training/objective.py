"""The paper's training loss, and validation on held-out pairs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import SplatentError
from ..hub.vae import DiffusersVae
from ..measure.metrics import Scorer, Scores
from ..measure.sheet import draw_comparison_sheet
from ..ops.images import to_float, to_uint8
from ..refine.grid import LATENT_SCALE
from .pairs import PairDataset, TrainingPair
from .settings import TrainSettings

_MAX_VALIDATION_PAIRS = 32
_MAX_SHEET_ROWS = 6


def compute_refiner_loss(
    refined: Tensor, pair: TrainingPair, settings: TrainSettings, vae: DiffusersVae, scorer: Scorer
) -> Tensor:
    """Latent MSE plus weighted LPIPS and RGB MSE. `refined` is the (1, 4, h, w) top-left tile, times `LATENT_SCALE`."""
    loss = F.mse_loss(refined, LATENT_SCALE * pair.latent[None].to(refined.device))
    if settings.lpips_weight or settings.rgb_weight:
        image = vae.decode_signed(refined / LATENT_SCALE)
        photo = 2 * to_float(pair.photo.to(refined.device))[None] - 1
        if settings.lpips_weight:
            if scorer.lpips is None:
                raise SplatentError("The LPIPS loss needs VGG, which cannot be loaded. Try --lpips-weight 0.")
            loss = loss + settings.lpips_weight * scorer.lpips(image, photo).mean()
        loss = loss + settings.rgb_weight * F.mse_loss(image, photo)
    return loss


@torch.no_grad()
def validate_refiner(
    refine_pair: Callable[[TrainingPair], Tensor], pairs: PairDataset, vae: DiffusersVae, scorer: Scorer
) -> tuple[dict[str, Any], Tensor]:
    """Return mean scores with and without the refiner, and a comparison sheet, for an evenly spaced subset of pairs."""
    scores: dict[str, list[Scores]] = {"unrefined": [], "refined": []}
    rows = []
    for index in range(0, len(pairs), -(-len(pairs) // _MAX_VALIDATION_PAIRS)):
        pair = pairs[index]
        row = [("photo", pair.photo)]
        for label, latent in {"unrefined": pair.tiles[:1], "refined": refine_pair(pair) / LATENT_SCALE}.items():
            image = vae.decode(latent)[0]
            scores[label].append(scorer(image, to_float(pair.photo)))
            row.append((f"{label}, {scores[label][-1].psnr:.2f} dB", to_uint8(image)))
        rows.append(row)
    means = {label: Scores.from_mean(values) for label, values in scores.items()}
    report = {label: {"psnr": mean.psnr, "ssim": mean.ssim, "lpips": mean.lpips} for label, mean in means.items()}
    return report, draw_comparison_sheet(rows[:: -(-len(rows) // _MAX_SHEET_ROWS)])
