"""The base class, inputs and outputs shared by Splat Latent Camera and Reference Refine."""

from typing import Any

from comfy_api.latest import io

from ..splatent_core.refine.passes import DEPTH_RANGES, FILL_MODES, PASS_NAMES
from ..splatent_core.refine.stacking import StackedFrames
from ..splatent_core.vae import VaeFingerprint
from .connections import UnavailableOutput, block_output, is_output_connected, is_output_required
from .sockets import Latent, wrap_latent

_FIRST_PASS_INDEX = 2
"""The output index of the first pass. Outputs 0 and 1 are the LATENT and the IMAGE."""


class FrameNode(io.ComfyNode):
    """A node that renders only the connected passes, and so renders again when that set changes.

    Rendering all five passes takes 3.3 times the memory of the IMAGE alone (10 channels against 3), and 1.5 times the
    CPU time (0.14 s against 0.09 s per frame, for the demo scene at 640×432).
    """

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        """Without a `vae` link the LATENT may be unavailable. Requiring it reruns the node, which reports the error."""
        return "vae" not in inputs and is_output_required(0), get_connected_passes()


def get_connected_passes() -> list[str]:
    return [name for index, name in enumerate(PASS_NAMES, _FIRST_PASS_INDEX) if is_output_connected(index)]


def create_pass_inputs() -> list[io.Input]:
    options = {"optional": True, "advanced": True}
    depth_tooltip = "The depth that is {}, where the photos' typical depth is 1. 0 follows `depth_range`."
    return [
        io.Combo.Input("fill", list(FILL_MODES), optional=True, tooltip="What holes show. Wan VACE expects grey."),
        io.Combo.Input(
            "depth_range",
            list(DEPTH_RANGES),
            tooltip="What `depth` is scaled to. each frame keeps a push-in from starting dark.",
            **options,
        ),
        io.Float.Input(
            "near", default=0.0, min=0.0, max=1e3, step=0.05, tooltip=depth_tooltip.format("white"), **options
        ),
        io.Float.Input(
            "far", default=0.0, min=0.0, max=1e3, step=0.05, tooltip=depth_tooltip.format("black"), **options
        ),
    ]


def create_frame_outputs(latent_tooltip: str, image_tooltip: str) -> list[io.Output]:
    return [
        io.Latent.Output(tooltip=latent_tooltip),
        io.Image.Output(tooltip=image_tooltip),
        io.Mask.Output(display_name="holes", tooltip="1 where the scene has nothing to show."),
        io.Image.Output(display_name="depth", tooltip="Near is white."),
        io.Mask.Output(display_name="confidence", tooltip="Falls where the photos barely see a surface, or disagree."),
        io.Image.Output(display_name="normals", tooltip="Red is right, green is up, and blue faces the camera."),
        io.Mask.Output(display_name="alpha", tooltip="1 on a subject that is shown alone, and otherwise everywhere."),
    ]


def wrap_frames(frames: StackedFrames, vae: VaeFingerprint | None, no_latent_reason: str) -> io.NodeOutput:
    """The node's outputs. Depth and normals are (N, H, W, 3) IMAGEs, and the other passes are (N, H, W) MASKs."""
    latent: Latent | UnavailableOutput
    if frames.latents is None or vae is None:
        latent = block_output(0, no_latent_reason)
    else:
        latent = wrap_latent(frames.latents, vae)
    passes = {
        name: stack.expand(-1, -1, -1, 3) if name in ("depth", "normals") else stack[..., 0]
        for name, stack in frames.passes.items()
    }
    skipped = UnavailableOutput("This pass was not rendered. Connect its output directly, and run again.")
    return io.NodeOutput(latent, frames.images, *(passes.get(name, skipped) for name in PASS_NAMES))
