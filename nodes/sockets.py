"""Custom socket types, shared input definitions, and conversion between LATENT dicts and the core's tensors."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.framing import MAX_FOV, MAX_SIDE, VIDEO_MODEL_PIXEL_COUNTS
from ..splatent_core.errors import SplatentError
from ..splatent_core.fit.presets import DEFAULT_PRESET, PRESETS
from ..splatent_core.vae import Vae, VaeFingerprint
from .connections import UnavailableOutput, block_output

CATEGORY = "Splatent"

ViewsIO = io.Custom("SPLATENT_VIEWS")
SceneIO = io.Custom("SPLATENT_SCENE")
CamerasIO = io.Custom("SPLATENT_CAMERAS")

Latent = dict[str, Any]
# The LATENT key of the VAE fingerprint. Its value is plain data and the same for every frame, so it stays valid when
# other nodes slice, sample or copy the LATENT.
_PROBE_KEY = "splatent_vae_probe"


def create_scene_input() -> io.Input:
    return SceneIO.Input("scene", tooltip="From Fit Latent Gaussians or Load Scene.")


def create_cameras_input() -> io.Input:
    return CamerasIO.Input("cameras", tooltip="From Camera Path, or from Load Views in the scene's world space.")


def create_size_inputs() -> list[io.Input]:
    size_tooltip = "0 follows the photos. Another shape is cut out of their view, unless `fov` is set."
    fov_tooltip = "Degrees across the shorter side. 0 follows the photos; wider than theirs opens holes."
    return [
        io.Int.Input("width", default=0, min=0, max=MAX_SIDE, step=8, optional=True, tooltip=size_tooltip),
        io.Int.Input("height", default=0, min=0, max=MAX_SIDE, step=8, optional=True, tooltip=size_tooltip),
        io.Float.Input("fov", default=0.0, min=0.0, max=MAX_FOV, step=1.0, optional=True, tooltip=fov_tooltip),
    ]


def create_video_model_input() -> io.Input:
    tooltip = "Picks a size and a number of frames that this model takes."
    return io.Combo.Input("video_model", list(VIDEO_MODEL_PIXEL_COUNTS), optional=True, tooltip=tooltip)


def create_seed_input(name: str, tooltip: str) -> io.Input:
    fixed = io.ControlAfterGenerate.fixed
    return io.Int.Input(name, default=0, min=0, max=2**64 - 1, control_after_generate=fixed, tooltip=tooltip)


def create_fit_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "preset",
            list(PRESETS),
            default=DEFAULT_PRESET,
            tooltip="best fits at the photos' full size, and takes over ten times as long as balanced. paper is the "
            "paper's own slow recipe, and needs encoded views. feed-forward runs no fit, and needs Views from Depth.",
        ),
        create_seed_input(
            "seed", "Another seed gives a slightly different fit. Keep it fixed, or every run fits again."
        ),
    ]


def wrap_latent(latents: Tensor, vae: VaeFingerprint) -> Latent:
    return {"samples": vae.to_comfy_samples(latents), _PROBE_KEY: vae.probe}


def unwrap_latent(latent: Latent) -> tuple[Tensor, VaeFingerprint | None]:
    """(N, C, h, w) latents, and their VAE's fingerprint if a Splatent node created the LATENT."""
    samples = latent["samples"]
    if samples.ndim == 5 and samples.shape[2] == 1:
        samples = samples[:, :, 0]
    if samples.ndim != 4:
        raise SplatentError(f"The LATENT has the shape {tuple(samples.shape)}, which is not a batch of still images.")
    return samples.float().cpu(), _get_vae_fingerprint(latent)


def require_decodable(latent: Latent, vae: Vae) -> None:
    """Raise unless `vae` matches the LATENT's fingerprint or, if it has none, its channel count."""
    if fingerprint := _get_vae_fingerprint(latent):
        fingerprint.require_same_space(VaeFingerprint.from_vae(vae), "the LATENT")
    elif (channel_count := latent["samples"].shape[1]) != vae.channels:
        raise SplatentError(f"This VAE does not match the LATENT: it has {vae.channels} channels, not {channel_count}.")


def _get_vae_fingerprint(latent: Latent) -> VaeFingerprint | None:
    probe = latent.get(_PROBE_KEY)
    return VaeFingerprint(probe) if probe is not None and len(probe) == latent["samples"].shape[1] else None


def reject_mixed_sizes(cameras: Cameras, output_index: int) -> UnavailableOutput | None:
    """Block a batched output if `cameras` differ in size. Return None if they can form one batch."""
    if len(set(cameras.sizes)) == 1:
        return None
    return block_output(
        output_index, "These views differ in size, so they cannot form one batch. Connect `views` instead."
    )
