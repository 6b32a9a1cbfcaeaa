"""Scene Noise: sampler noise that is attached to the scene's surfaces."""

from dataclasses import dataclass

import torch
from comfy_api.latest import io
from torch import Tensor

from ..splatent_core.cameras import Cameras
from ..splatent_core.edit.noise import generate_scene_noise
from ..splatent_core.errors import SplatentError
from ..splatent_core.scene import Scene
from ..splatent_core.splat import Splatter
from .frontend import with_node_reporting
from .runtime import create_node_progress, prepare_node_backend
from .sockets import CATEGORY, Latent, create_cameras_input, create_scene_input, create_seed_input


@dataclass(frozen=True, eq=False)
class _SceneNoiseGenerator:
    """Implements ComfyUI's NOISE interface: a `seed` attribute and `generate_noise`."""

    scene: Scene
    cameras: Cameras
    seed: int

    def generate_noise(self, latent: Latent) -> Tensor:
        """Noise in the shape of the samples: (N, C, h, w), (N, C, 1, h, w), or (B, C, T, h, w) for a clip."""
        samples, cameras, progress = latent["samples"], self.cameras, create_node_progress()
        is_clip = samples.ndim == 5 and samples.shape[2] > 1
        batch_indices = list(latent.get("batch_index") or range(len(samples)))
        if is_clip:
            cameras = cameras[torch.linspace(0, len(cameras) - 1, samples.shape[2]).round().long().tolist()]
        elif max(batch_indices) >= len(cameras) or ("batch_index" not in latent and len(samples) != len(cameras)):
            raise SplatentError(
                f"The LATENT has {max(batch_indices) + 1} frames, but Scene Noise has {len(cameras)} cameras."
            )
        else:
            cameras = cameras[range(max(batch_indices) + 1)]
        splatter, size = Splatter(self.scene, prepare_node_backend(progress)), (samples.shape[-1], samples.shape[-2])
        noise = generate_scene_noise(splatter, cameras, samples.shape[1], size, self.seed, progress)
        noise = noise.transpose(0, 1).expand_as(samples) if is_clip else noise[batch_indices].view_as(samples)
        return noise.to(samples.dtype)


class SceneNoise(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SplatentSceneNoise",
            display_name="Scene Noise",
            category=f"{CATEGORY}/edit",
            search_aliases=["consistent noise", "flicker"],
            description="White noise that sticks to the scene's surfaces from frame to frame.",
            inputs=[
                create_scene_input(),
                create_cameras_input(),
                create_seed_input("noise_seed", "Another seed gives other noise. It does not refit."),
            ],
            outputs=[io.Noise.Output(tooltip="For SamplerCustomAdvanced, with a LATENT of the same cameras.")],
        )

    @classmethod
    @with_node_reporting
    def execute(cls, scene: Scene, cameras: Cameras, noise_seed: int) -> io.NodeOutput:
        return io.NodeOutput(_SceneNoiseGenerator(scene, cameras, noise_seed))
