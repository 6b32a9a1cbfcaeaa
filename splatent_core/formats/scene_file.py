"""Saves and loads scenes as safetensors files. docs/formats.md specifies the tensors and metadata."""

import io
import json
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..cameras import Cameras, LocalSpace, Size
from ..corrections import Corrections
from ..errors import SplatentError
from ..gaussians import Gaussians
from ..scene import MAX_HINT_COUNT, TRANSPARENT, CropBox, Plane, Scene, SubjectMasks
from ..system.files import write_atomically
from ..vae import VaeFingerprint
from ..views import Encoding, Timeline, Views, redact_views

FORMAT = "splatent-scene"
VERSION = 4
"""The newest version. Each older one is a subset of it, so one reader handles all."""
_COMPATIBLE_VERSION, _EXTRA_MATTES_VERSION = 2, 3
"""A scene is written in the oldest version that holds it, so that older releases open every scene that they can."""
_JPEG_QUALITY, _MAX_EXTRA_VIEW_COUNT, _MAX_RENDER_SCALE = 95, 1_000, 64
_MAX_MASK_SIZE_RATIO = 64
"""Of a subject mask's pixel count to a photo's. Repainting a scene can make its photos smaller than its masks."""


def save_scene(scene: Scene, path: Path) -> None:
    """Write the scene atomically. Masked pixels are inpainted first, and latents that encode them are omitted."""
    views = redact_views(scene.views)
    if scene.views.encoding and not views.encoding:
        message = (
            "Splatent: the scene's latents encode masked pixels, so they are not saved. Pass it through Encode Scene."
        )
        logging.getLogger("splatent").warning(message)
    tensors = {
        **_get_gaussian_tensors(scene.gaussians),
        **{f"photos.{index}": photo for index, photo in enumerate(views.photos)},
        **{f"mattes.{index}": matte for index, matte in enumerate(views.mattes or ())},
        **_get_camera_tensors("cameras", views.cameras),
        "points": views.points,
        "point_colours": views.point_colours,
        "frame.origin": scene.space.origin,
        **_get_correction_tensors("corrections", scene.corrections),
    }
    settings: dict[str, Any] = {
        "names": views.cameras.names,
        "max_side": views.max_side,
        "unit": scene.space.unit,
        "render_scale": scene.render_scale,
    }
    if views.encoding is not None and scene.latent_features is not None:
        tensors |= {f"latents.{index}": latent for index, latent in enumerate(views.encoding.latents)}
        tensors |= {"vae.probe": views.encoding.vae.probe, "latent_features": scene.latent_features}
        settings["video_vae"] = views.encoding.vae.is_video
    version = _COMPATIBLE_VERSION
    if views.extra_views and scene.extra_corrections:
        version = _EXTRA_MATTES_VERSION if views.mattes or views.extra_views.mattes else version
        for index, photo in enumerate(views.extra_views.photos):
            tensors[f"extras.photos.{index}"] = _encode_image(photo, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        for index, matte in enumerate(views.extra_views.mattes or ()):
            tensors[f"extras.mattes.{index}"] = _encode_image(matte, "PNG", compress_level=1)
        tensors |= _get_correction_tensors("extras", scene.extra_corrections)
        tensors |= _get_camera_tensors("extras", views.extra_views.cameras)
        settings["extras"] = {"names": views.extra_views.cameras.names, "size": views.extra_views.cameras.size}
    if views.timeline:
        tensors |= _get_camera_tensors("timeline", views.timeline.cameras)
        tensors["timeline.seconds"] = views.timeline.seconds
        settings["timeline"] = {"names": views.timeline.cameras.names, "size": views.timeline.cameras.size}
        settings["timeline"]["frame_count"] = views.timeline.frame_count
    if scene.subject is not None:
        tensors["subject"] = scene.subject
    if scene.subject is not None or scene.background is not None or not scene.has_photos:
        settings["shown"] = {"background": scene.background, "has_photos": scene.has_photos}
    if scene.ground:  # An older release ignores the ground, and shows the same frames unless they have a shadow.
        tensors["ground"] = torch.stack([scene.ground.origin, scene.ground.normal])
    if scene.subject_length or scene.shadow_opacity or scene.background == TRANSPARENT:
        settings["subject_length"], settings["shadow_opacity"], version = (
            scene.subject_length,
            scene.shadow_opacity,
            VERSION,
        )
    if scene.crop_boxes:
        tensors["crops"] = torch.stack([box.transform for box in scene.crop_boxes])
        settings["inverted_crops"], version = [box.is_inverted for box in scene.crop_boxes], VERSION
    if masks := scene.subject_masks:
        tensors |= {
            f"masks.images.{i}": _encode_image(image, "PNG", compress_level=1) for i, image in enumerate(masks.images)
        }
        tensors |= _get_camera_tensors("masks", masks.cameras)
        settings["masks"], version = {"names": masks.cameras.names, "size": masks.cameras.size}, VERSION
    metadata = {"format": FORMAT, "version": str(version), "settings": json.dumps(settings)}
    # Cloned, because safetensors rejects tensors that share memory.
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, metadata)


def _get_gaussian_tensors(gaussians: Gaussians) -> dict[str, Tensor]:
    return {
        "gaussians.means": gaussians.means,
        "gaussians.scales": gaussians.scales,
        "gaussians.quaternions": gaussians.quaternions,
        "gaussians.opacities": gaussians.opacities,
        "gaussians.colour_sh": gaussians.colour_sh,
    }


def _get_correction_tensors(prefix: str, corrections: Corrections) -> dict[str, Tensor]:
    return {f"{prefix}.log_gains": corrections.log_gains, f"{prefix}.offsets": corrections.offsets}


def _get_camera_tensors(prefix: str, cameras: Cameras) -> dict[str, Tensor]:
    return {f"{prefix}.K": cameras.K, f"{prefix}.world_to_camera": cameras.world_to_camera}


def _encode_image(pixels: Tensor, image_format: str, **options: int) -> Tensor:
    """Return the bytes of an image file that holds (H, W, C) uint8 `pixels`."""
    file = io.BytesIO()
    Image.fromarray(pixels.numpy()).save(file, image_format, **options)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _decode_image(data: Tensor, image_format: str, mode: str, size: Size) -> Tensor:
    with Image.open(io.BytesIO(data.numpy().tobytes()), formats=[image_format]) as image:
        if image.size != size:
            raise ValueError("the size of an image in `extras` or `masks`")
        return torch.from_numpy(np.array(image.convert(mode)))


def require_replaceable(path: Path) -> None:
    """Raise if `path` is a directory or a non-empty file other than a scene. Call it before a long fit."""
    if path.exists():
        try:
            with safe_open(path, "pt") as file:
                if (file.metadata() or {}).get("format") == FORMAT:
                    return
        except (SafetensorError, OSError):
            pass
        if path.is_dir() or path.stat().st_size:
            raise SplatentError(f"{path} exists and is not a scene, so it will not be replaced.")


def load_scene(path: Path) -> Scene:
    if not path.is_file():
        raise SplatentError(f"There is no scene file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise SplatentError(f"{path} is a safetensors file, but not a Splatent scene.")
            if int(metadata["version"]) > VERSION:
                raise SplatentError(f"{path} has format version {metadata['version']}. Update Splatent to open it.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        return _parse_scene(tensors, metadata["settings"])
    except SafetensorError as error:
        raise SplatentError(f"{path} is cut short, or is not a Splatent scene ({error}).") from error
    except OSError as error:
        raise SplatentError(f"{path} cannot be read: {error}") from error
    except (KeyError, ValueError, TypeError, IndexError, OverflowError, Image.DecompressionBombError) as error:
        raise SplatentError(f"{path} is damaged: {error} is missing or wrong.") from error


def _parse_scene(tensors: dict[str, Tensor], settings_json: str) -> Scene:
    """Validate the stored tensors and build the scene. A KeyError names the missing or invalid entry."""

    def get_tensor(name: str, *shape: int | None, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a tensor after checking its dtype, finiteness and shape. None in `shape` accepts any length."""
        tensor = tensors[name]
        is_expected_shape = tensor.ndim == len(shape) and all(
            n in (None, m) for n, m in zip(shape, tensor.shape, strict=True)
        )
        if (
            not is_expected_shape
            or tensor.dtype != dtype
            or (tensor.is_floating_point() and not tensor.isfinite().all())
        ):
            raise KeyError(name)
        return tensor

    def parse_cameras(prefix: str, names: list[str], sizes: list[Size]) -> Cameras:
        K = get_tensor(f"{prefix}.K", len(names), 3, 3, dtype=torch.float64)
        poses = get_tensor(f"{prefix}.world_to_camera", len(names), 4, 4, dtype=torch.float64)
        return Cameras(tuple(map(str, names)), tuple(sizes), K, poses)

    def parse_frame_cameras(prefix: str) -> Cameras:
        names, (width, height) = settings[prefix]["names"], map(int, settings[prefix]["size"])
        if not names or min(width, height) < 1:
            raise KeyError(prefix)
        return parse_cameras(prefix, names, [(width, height)] * len(names))

    def parse_images(prefix: str, image_format: str, mode: str, image_cameras: Cameras) -> tuple[Tensor, ...]:
        return tuple(
            _decode_image(get_tensor(f"{prefix}.{index}", None, dtype=torch.uint8), image_format, mode, size)
            for index, size in enumerate(image_cameras.sizes)
        )

    def parse_corrections(prefix: str, view_count: int) -> Corrections:
        log_gains = get_tensor(f"{prefix}.log_gains", view_count, 3)
        return Corrections(log_gains, get_tensor(f"{prefix}.offsets", view_count, 6))

    settings = json.loads(settings_json)
    photos = tuple(
        get_tensor(f"photos.{index}", None, None, 3, dtype=torch.uint8) for index in range(len(settings["names"]))
    )
    cameras = parse_cameras("cameras", settings["names"], [(photo.shape[1], photo.shape[0]) for photo in photos])
    means = get_tensor("gaussians.means", None, 3)
    gaussian_count = len(means)
    gaussians = Gaussians(
        means,
        get_tensor("gaussians.scales", gaussian_count, 3),
        get_tensor("gaussians.quaternions", gaussian_count, 4),
        get_tensor("gaussians.opacities", gaussian_count),
        get_tensor("gaussians.colour_sh", gaussian_count, None, 3),
    )
    encoding, features = None, None
    if "video_vae" in settings:
        vae = VaeFingerprint(get_tensor("vae.probe", None, None, None), bool(settings["video_vae"]))
        shapes = [(vae.channels, height // vae.ratio, width // vae.ratio) for width, height in cameras.sizes]
        encoding = Encoding(vae, tuple(get_tensor(f"latents.{index}", *shape) for index, shape in enumerate(shapes)))
        features = get_tensor("latent_features", gaussian_count, vae.channels)
    points = get_tensor("points", None, 3, dtype=torch.float64)
    colours = get_tensor("point_colours", len(points), 3, dtype=torch.uint8)
    mattes = None
    if "mattes.0" in tensors:
        mattes = tuple(
            get_tensor(f"mattes.{i}", *photo.shape[:2], 2, dtype=torch.uint8) for i, photo in enumerate(photos)
        )
    max_side, extra_views, extra_corrections, timeline = int(settings["max_side"]), None, None, None
    if "extras" in settings:
        frame_cameras = parse_frame_cameras("extras")
        # Without these limits, a small file could decode to an arbitrarily large image.
        if len(frame_cameras) > _MAX_EXTRA_VIEW_COUNT or frame_cameras.max_pixel_count > 2 * cameras.max_pixel_count:
            raise KeyError("extras")
        extra_photos = parse_images("extras.photos", "JPEG", "RGB", frame_cameras)
        extra_views = Views(frame_cameras, extra_photos, points[:0], colours[:0], max_side)
        if "extras.mattes.0" in tensors:
            extra_views = replace(extra_views, mattes=parse_images("extras.mattes", "PNG", "LA", frame_cameras))
        extra_corrections = parse_corrections("extras", len(frame_cameras))
    if "timeline" in settings:
        frame_cameras = parse_frame_cameras("timeline")
        seconds = get_tensor("timeline.seconds", len(frame_cameras), dtype=torch.float64)
        timeline = Timeline(frame_cameras, seconds, int(settings["timeline"].get("frame_count", 0)))
    views = Views(cameras, photos, points, colours, max_side, encoding, mattes, extra_views, timeline)
    space = LocalSpace(get_tensor("frame.origin", 3, dtype=torch.float64), float(settings["unit"]))
    corrections, render_scale = parse_corrections("corrections", len(cameras)), float(settings["render_scale"])
    if not (0 < space.unit < math.inf and 0 < render_scale <= _MAX_RENDER_SCALE):
        raise KeyError("unit or render_scale")
    scene = Scene(views, space, gaussians, render_scale, corrections, features, extra_corrections)
    if display_settings := settings.get("shown"):
        subject = get_tensor("subject", None, 3) if "subject" in tensors else None
        background = display_settings["background"] and tuple(
            min(1.0, max(0.0, display_settings["background"][i])) for i in range(3)
        )
        background = TRANSPARENT if display_settings["background"] == list(TRANSPARENT) else background
        scene = replace(
            scene, subject=subject, background=background or None, has_photos=bool(display_settings["has_photos"])
        )
    if not 0 <= (subject_length := float(settings.get("subject_length", 0))) < math.inf:
        raise KeyError("subject_length")
    if flags := settings.get("inverted_crops"):
        scene = replace(scene, crop_boxes=tuple(map(CropBox, get_tensor("crops", len(flags), 3, 4), map(bool, flags))))
    if "ground" in tensors:
        origin, normal = get_tensor("ground", 2, 3)
        if abs(normal.norm() - 1) > 1e-3:
            raise KeyError("ground")
        scene = replace(scene, ground=Plane(origin, normal))
    if "masks" in settings:
        mask_cameras = parse_frame_cameras("masks")
        max_count = len(views) + len(extra_views or ()) + MAX_HINT_COUNT
        if (
            len(mask_cameras) > max_count
            or mask_cameras.max_pixel_count > _MAX_MASK_SIZE_RATIO * cameras.max_pixel_count
        ):
            raise KeyError("masks")
        scene = replace(
            scene, subject_masks=SubjectMasks(mask_cameras, parse_images("masks.images", "PNG", "L", mask_cameras))
        )
    if not 0 <= (shadow_opacity := float(settings.get("shadow_opacity", 0))) <= 1:
        raise KeyError("shadow_opacity")
    return replace(scene, subject_length=subject_length, shadow_opacity=shadow_opacity)
