"""Workflows in which a Wan video model completes the rendered frames."""

from typing import Any

from . import models
from .models import Model
from .plan import (
    Node,
    Plan,
    create_collapsed_node,
    create_fit_node,
    create_node,
    create_prompt_nodes,
    create_refine_node,
    create_sampler_node,
    create_vae_node,
    create_video_loader_node,
    create_video_nodes,
)

_FRAME_RATE, _FRAME_COUNT = 16, 81
_GREY = 0x808080
_SIZE_LINKS = {"width": "@size", "height": "@size.1", "length": "@size.2"}
_CONDITIONING_LINKS = {"positive": "@positive", "negative": "@negative", "vae": "@vae"}
_LORA_NOTE = (
    "**Shaky or blurred?** The LoRA trades quality for speed. Bypass Load LoRA (Ctrl+B), and set `steps` to 20 and "
    "`cfg` to 6."
)
_PHOTO_NOTE = "Drop a photo on Load Photos, describe it in the prompt, and aim Camera Move."
_LENS_NOTE = (
    "MoGe finds the depth, the lens and the sky. If you know the lens, set `fov` in Views from Depth. With no GPU, "
    "MoGe needs ComfyUI's `--fp32-text-enc` flag."
)
_PHOTO_PROMPT = "a still scene, as the camera moves slowly round it"


def create_model_nodes(model: Model, lora: Model, lora_strength: float, **unet_inputs: Any) -> list[Node]:
    return [
        create_node("unet", "UNETLoader", unet_name=model, **unet_inputs),
        create_node("lora", "LoraLoaderModelOnly", model="@unet", lora_name=lora, strength_model=lora_strength),
        create_collapsed_node("model", "ModelSamplingSD3", model="@lora", shift=8),
        create_node("text", "CLIPLoader", clip_name=models.WAN_TEXT_ENCODER, type="wan"),
        create_vae_node(models.WAN_VAE),
    ]


def create_wan_prompt_nodes(prompt: str) -> list[Node]:
    return create_prompt_nodes("@text", prompt, "blurry, grey patches, text, watermark")


def create_few_step_sampler_node(model: str) -> Node:
    links = {"model": model, "positive": "@wan", "negative": "@wan.1", "latent_image": "@wan.2"}
    return create_sampler_node(**links, steps=4, cfg=1, sampler_name="uni_pc", scheduler="simple")


def create_size_node() -> Node:
    return create_collapsed_node("size", "GetImageSize", image="@refine.1")


def create_vace_columns(prompt: str) -> list[list[Node]]:
    """VACE keeps the content of masked pixels that are not grey, so the mask is grown before it is filled."""
    fill_links = {"destination": "@refine.1", "source": "@grey", "mask": "@grow"}
    control_links = {"control_video": "@fill", "control_masks": "@grow"}
    return [
        [*create_model_nodes(models.VACE, models.VACE_LORA, 0.7), *create_wan_prompt_nodes(prompt)],
        [
            create_node("grow", "GrowMask", mask="@refine.2", expand=4),
            create_collapsed_node("grey", "EmptyImage", "Grey", width=1, height=1, color=_GREY),
            create_collapsed_node("fill", "ImageCompositeMasked", "Grey the holes", **fill_links, resize_source=True),
            create_size_node(),
            create_node("wan", "WanVaceToVideo", **_CONDITIONING_LINKS, **_SIZE_LINKS, **control_links),
            create_few_step_sampler_node("@model"),
        ],
    ]


def create_uni3c_columns() -> list[list[Node]]:
    image_links = {"start_image": "@first", "clip_vision_output": "@embedding"}
    control_links = {"model": "@model", "model_patch": "@patch", "vae": "@vae", "render_video": "@refine.1"}
    return [
        [
            *create_model_nodes(models.WAN_I2V, models.WAN_I2V_LORA, 1, weight_dtype="fp8_e4m3fn"),
            create_node("patch", "ModelPatchLoader", name=models.UNI3C),
            create_node("vision", "CLIPVisionLoader", clip_name=models.WAN_VISION_ENCODER),
            *create_wan_prompt_nodes(_PHOTO_PROMPT),
        ],
        [
            create_collapsed_node("first", "ImageFromBatch", "First frame", image="@refine.1"),
            create_collapsed_node("embedding", "CLIPVisionEncode", clip_vision="@vision", image="@first", crop="none"),
            create_size_node(),
            create_node("control", "WanUni3CControlnetApply", "Apply Uni3C", **control_links),
            create_node("wan", "WanImageToVideo", **_CONDITIONING_LINKS, **_SIZE_LINKS, **image_links),
            create_few_step_sampler_node("@control"),
        ],
    ]


def create_photo_groups(**refine_inputs: Any) -> dict[str, list[list[Node]]]:
    return {
        "1. Photo to a scene": [
            [
                create_node("photo", "SplatentLoadPhotos", max_photos=1),
                create_node("net", "LoadMoGeModel", model_name=models.MOGE),
                create_node("depth", "MoGeInference", moge_model="@net", image="@photo"),
                create_node("load", "SplatentViewsFromDepth", geometry="@depth"),
            ]
        ],
        "2. Direct the shot": [
            [
                create_node("path", "SplatentCameraMove", scene="@load.3", orbit=20, push=0.1, video_model="Wan 480p"),
                create_refine_node(scene="@load.3", **refine_inputs),
            ]
        ],
    }


def create_output_columns(name: str, **inputs: Any) -> list[list[Node]]:
    decode = create_collapsed_node("decode", "VAEDecode", samples="@sampler", vae="@vae")
    return [[decode, *create_video_nodes(name, **({"fps": _FRAME_RATE} | inputs))]]


PLANS = {
    "one_photo_move": Plan(
        f"{_PHOTO_NOTE} Wan VACE paints what the move uncovers.\n\n{_LENS_NOTE}\n\n{_LORA_NOTE}",
        create_photo_groups()
        | {"3. Wan VACE": create_vace_columns(_PHOTO_PROMPT), "4. Video": create_output_columns("one_photo_move")},
    ),
    "uni3c": Plan(
        f"{_PHOTO_NOTE} Wan animates the photo, and Uni3C makes its camera follow the render. Unlike VACE, it draws "
        f"every pixel anew, so things can move.\n\n{_LENS_NOTE}\n\n{_LORA_NOTE}",
        create_photo_groups(fill="grey")
        | {"3. Wan with Uni3C": create_uni3c_columns(), "4. Video": create_output_columns("uni3c")},
    ),
    "reshoot": Plan(
        "Drop a video of a scene that keeps still on Load Views. Five seconds of it are shot again along a steadier "
        "path, at Wan's 16 frames a second, and Wan VACE paints any holes. Source Cameras' `start_time` picks which "
        "five.\n\n**A new move:** add Camera Move, connect the scene, set `video_model` to Wan 480p, and wire its "
        "cameras to Reference Refine.\n\n**To stabilise a whole clip,** use the `stabilise` template.\n\n"
        f"{_LORA_NOTE}",
        {
            "1. Video to a scene": [[create_video_loader_node(), create_fit_node()]],
            "2. A steadier move": [
                [
                    create_node(
                        "path", "SplatentSourceCameras", scene="@fit", video_model="Wan 480p", max_frames=_FRAME_COUNT
                    ),
                    create_refine_node(),
                ]
            ],
            "3. Wan VACE": create_vace_columns("a still scene, filmed with a steady camera"),
            "4. Video": create_output_columns("reshoot", fps=[_FRAME_RATE, "@path.1"], audio="@path.2"),
        },
    ),
}
