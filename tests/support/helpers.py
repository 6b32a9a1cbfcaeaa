"""Test doubles and input builders that many tests share."""

import math
import os
import struct
from contextlib import suppress
from importlib.util import find_spec

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation

from splatent_core.fit.presets import SurfaceFitConfig
from splatent_core.hub.unet import create_unet
from splatent_core.raster.reference.backend import Backend
from splatent_core.refine.renderer import Renderer, RenderOptions
from splatent_core.refine.weights import UnetShape

CPU = torch.device("cpu")
REFERENCE_BACKEND = Backend("torch", CPU)
needs_warp = pytest.mark.skipif(not find_spec("warp"), reason="needs Warp, which has no wheel for this machine")
QUICK_CONFIG = SurfaceFitConfig(steps=120, max_gaussians=6_000, pixel_count=4_000)
SMALL_UNET = UnetShape(widths=(64, 128), attention=(True, True), layers=1)


class BlockVae:
    """A VAE of any shape whose first three channels are the mean colour of a block."""

    is_video = False

    def __init__(self, channels=4, ratio=8, seed=0):
        self.channels, self.ratio = channels, ratio
        self._colour_to_latent = 8 * torch.randn(channels, 3, generator=torch.Generator().manual_seed(seed))

    def encode(self, images):
        return torch.einsum("cj,njhw->nchw", self._colour_to_latent, F.avg_pool2d(images.cpu() - 0.5, self.ratio))

    def decode(self, latents):
        colour = torch.einsum("jc,nchw->njhw", self._colour_to_latent.pinverse(), latents) + 0.5
        return F.interpolate(colour, scale_factor=self.ratio).clamp(0, 1)


def render_gaussians_only(splatter, cameras):
    """Render frames with no refinement."""
    return Renderer(splatter, RenderOptions("none")).render_frames(cameras)


def create_symlink(path, target):
    """Skips the test on a Windows that does not allow links, or on Wine, which ignores them."""
    with suppress(OSError):
        path.symlink_to(target)
    if os.name == "nt" and not path.is_symlink():
        pytest.skip("needs symbolic links")
    assert path.is_symlink()


def create_random_unet(shape=SMALL_UNET, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return create_unet(shape).eval().requires_grad_(False)


def save_paper_checkpoint(unet, path):
    torch.save({"state_dict_unet": unet.state_dict(), "optimizer": {"state": {0: {"exp_avg": torch.ones(9)}}}}, path)


def compute_paper_step(unet, prompt, latent, references):
    """The paper's stage 2 with its own constants, independent of the product's implementation."""
    tiles = [latent, *references]
    columns = {1: 1, 2: 1, 4: 2, 6: 3}[len(tiles)]
    rows = [torch.cat(tiles[start : start + columns], 2) for start in range(0, len(tiles), columns)]
    z = 0.18215 * torch.cat(rows, 1)[None]
    clean = 1.3013366 * z - 0.8327527 * unet(z, 300, prompt).sample
    return clean[0, :, : latent.shape[1], : latent.shape[2]] / 0.18215


def find_nearest_latents(scene, camera, count):
    def compute_pose_distance(view):
        translation = (view.centres - camera.centres).norm() / scene.space.unit
        return float(translation + 0.5 * (view.rotations - camera.rotations).norm())

    distances = [compute_pose_distance(view) for view in scene.views.cameras]
    return [scene.encoding.latents[i] for i in sorted(range(len(distances)), key=distances.__getitem__)[:count]]


def convert_to_binary(model):
    """Replace a text model of PINHOLE cameras by the equivalent binary model."""

    def read_and_delete_rows(name):
        path = model / f"{name}.txt"
        lines = [line.split() for line in path.read_text(encoding="utf-8").splitlines() if line]
        path.unlink()
        return lines

    records = {
        "cameras": [
            struct.pack("<IIQQ4d", int(r[0]), 1, *map(int, r[2:4]), *map(float, r[4:]))
            for r in read_and_delete_rows("cameras")
        ],
        "images": [
            struct.pack("<I7dI", int(r[0]), *map(float, r[1:8]), int(r[8]))
            + " ".join(r[9:]).encode()
            + struct.pack("<xQ2dq", 1, 3.0, 4.0, -1)
            for r in read_and_delete_rows("images")
        ],
        "points3D": [
            struct.pack("<Q3d3BdQ2I", int(r[0]), *map(float, r[1:4]), *map(int, r[4:7]), 0.5, 1, 1, 0)
            for r in read_and_delete_rows("points3D")
        ],
    }
    for name, entries in records.items():
        (model / f"{name}.bin").write_bytes(struct.pack("<Q", len(entries)) + b"".join(entries))


def write_video(path, frames, rotation=0, rate=10, options=None, **tags):
    """`frames` are (H, W, 3) RGB arrays, or `av.VideoFrame`s."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, {"crf": "12", "preset": "ultrafast"} | (options or {}))
        frames = [f if isinstance(f, av.VideoFrame) else av.VideoFrame.from_ndarray(f, "rgb24") for f in frames]
        stream.codec_context.width, stream.codec_context.height = frames[0].width, frames[0].height
        stream.codec_context.pix_fmt = "yuv420p10le" if "color_trc" in tags else "yuv420p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    if rotation:  # the track header's matrix, in 16.16 fixed point
        data = bytearray(path.read_bytes())
        cos, sin = (round(f(math.radians(rotation))) << 16 for f in (math.cos, math.sin))
        struct.pack_into(">5i", data, data.index(b"tkhd") + 44, cos, sin, 0, -sin, cos)
        path.write_bytes(data)


def compute_rotation_errors(actual, expected):
    """Per-camera rotation errors in degrees, after removing the mean rotation between the two sets."""
    offsets = Rotation.from_matrix((expected.rotations.mT @ actual.rotations).numpy())
    return np.degrees((offsets * offsets.mean().inv()).magnitude())


def write_test_models(models):
    """Small random models under the names that the shipped workflows reference."""
    for directory in ("diffusion_models", "text_encoders", "loras", "checkpoints", "controlnet", "geometry_estimation"):
        (models / directory).mkdir(parents=True)
    save_paper_checkpoint(create_random_unet(), models / "diffusion_models/splatent_checkpoint.pkl")
    # ComfyUI detects SD 2's text encoder by its layer count. A layer of zeros is the identity.
    shapes = {f"self_attn.{name}_proj": (1024, 1024) for name in ("q", "k", "v", "out")}
    shapes |= {"mlp.fc1": (4096, 1024), "mlp.fc2": (1024, 4096), "layer_norm1": (1024,), "layer_norm2": (1024,)}
    tensors = {
        f"encoder.layers.{layer}.{name}.{kind}": torch.zeros(shape if kind == "weight" else shape[:1], dtype=torch.half)
        for layer in range(23)
        for name, shape in shapes.items()
        for kind in ("weight", "bias")
    }
    tensors |= {
        "embeddings.token_embedding.weight": torch.zeros(49408, 1024, dtype=torch.half),
        "embeddings.position_embedding.weight": torch.arange(77 * 1024.0).sin().view(77, 1024).half(),
        "final_layer_norm.weight": torch.ones(1024).half(),
        "final_layer_norm.bias": torch.zeros(1024).half(),
    }
    save_file({f"text_model.{k}": v for k, v in tensors.items()}, models / "text_encoders/model.fp16.safetensors")
