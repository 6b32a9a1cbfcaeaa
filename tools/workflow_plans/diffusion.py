"""Workflows in which an image diffusion model refines or edits the frames."""

from . import models
from .plan import (
    LOAD_VIEWS,
    SCENE_GROUP,
    Node,
    Plan,
    create_collapsed_node,
    create_decode_node,
    create_fit_node,
    create_node,
    create_path_node,
    create_prompt_nodes,
    create_refine_node,
    create_render_nodes,
    create_sampler_node,
    create_vae_node,
    create_video_nodes,
)

_PAINTING_PROMPT = "an oil painting of a still life on a table in a courtyard, thick brush strokes"
_REPAIR_PROMPT = (
    "Repair image 1: fill its grey areas and sharpen its blurred parts, with the detail of image 2. Keep the "
    "viewpoint, the layout and the colours of image 1 exactly."
)
_CONTROL_LINKS = {"positive": "@control", "negative": "@control.1"}
_PICK_CAMERA = create_node("pick", "SplatentPickCameras", cameras="@path")
_DECODE_FRAME = create_collapsed_node("decode", "VAEDecode", samples="@sampler", vae="@vae")
_ADD_VIEWS = create_node("add", "SplatentAddViews", scene="@fit", cameras="@pick", images="@decode")


def create_checkpoint_nodes(prompt: str) -> list[Node]:
    return [
        create_node("model", "CheckpointLoaderSimple", ckpt_name=models.SD15),
        *create_prompt_nodes("@model.1", prompt, "blurry, text, watermark"),
    ]


def create_controlnet_nodes() -> list[Node]:
    links = {"positive": "@positive", "negative": "@negative", "control_net": "@net", "image": "@refine.3"}
    return [
        create_node("net", "ControlNetLoader", control_net_name=models.DEPTH_CONTROLNET),
        create_node("control", "ControlNetApplyAdvanced", **links),
    ]


def create_custom_sampler_node() -> Node:
    links = {"noise": "@noise", "guider": "@guider", "sampler": "@method", "sigmas": "@sigmas"}
    return create_node("sampler", "SamplerCustomAdvanced", **links, latent_image="@refine")


def create_edit_model_columns() -> list[list[Node]]:
    """FLUX.2 klein, with the frame and the photo as references. The frame's latent also sets the size."""
    return [
        [
            create_node("model", "UNETLoader", unet_name=models.KLEIN),
            create_node("text", "CLIPLoader", clip_name=models.KLEIN_TEXT_ENCODER, type="flux2"),
            create_node("prompt", "CLIPTextEncode", "Prompt", clip="@text", text=_REPAIR_PROMPT),
            create_node("photo", "SplatentNearestPhoto", scene="@fit", cameras="@pick"),
            create_collapsed_node("encode", "VAEEncode", pixels="@photo", vae="@vae"),
            create_collapsed_node("first", "ReferenceLatent", "Image 1", conditioning="@prompt", latent="@refine"),
            create_collapsed_node("second", "ReferenceLatent", "Image 2", conditioning="@first", latent="@encode"),
            create_collapsed_node("guider", "BasicGuider", model="@model", conditioning="@second"),
            create_collapsed_node("method", "KSamplerSelect", sampler_name="euler"),
            create_collapsed_node("size", "GetImageSize", image="@refine.1"),
            create_collapsed_node("sigmas", "Flux2Scheduler", steps=4, width="@size", height="@size.1"),
        ],
        [
            create_node("noise", "RandomNoise", noise_seed=0, control_after_generate="fixed"),
            create_custom_sampler_node()._replace(is_collapsed=True),
            _DECODE_FRAME,
            create_collapsed_node("pair", "ImageStitch", image1="@refine.1", image2="@decode"),
            create_node("preview", "PreviewImage", "Before and after", images="@pair"),
            _ADD_VIEWS,
        ],
    ]


PLANS = {
    "paper": Plan(
        "The paper's method: Gaussians carry latents, and one SD-Turbo pass takes detail from the nearest photos. "
        "For its exact recipe, set `preset` to `paper` and `input_gain` to 1.\n\n"
        "The authors' refiner is for **non-commercial use only**. You can make your own with `splatent train`.",
        {
            "1. Latent Gaussians": [
                [
                    create_vae_node(),
                    LOAD_VIEWS,
                    create_node("encode", "SplatentEncodeLatents", views="@load", vae="@vae"),
                ],
                [create_path_node(), create_fit_node("@encode", "balanced")],
            ],
            "2. Splat and refine": [
                [
                    create_node("model", "SplatentLoadRefiner", refiner=models.REFINER),
                    create_node("clip", "CLIPLoader", clip_name=models.SD_TURBO_TEXT_ENCODER),
                    create_node("text", "CLIPTextEncode", "Prompt", clip="@clip", text="remove degradation"),
                    create_node("splat", "SplatentSplatCamera", scene="@fit", cameras="@path"),
                ],
                [
                    create_node(
                        "grid",
                        "SplatentGridRefine",
                        model="@model",
                        conditioning="@text",
                        latent="@splat",
                        scene="@fit",
                        cameras="@path",
                    ),
                    create_decode_node("@grid"),
                ],
            ],
            "3. Video": [create_video_nodes("paper")],
        },
    ),
    "img2img_depth": Plan(
        "Every frame is sampled, held in place by its depth and by noise that sticks to the scene. "
        "Lower `denoise` to stay nearer the photos.\n\nFor one look that holds from every side, use the `restyle` "
        "template.",
        SCENE_GROUP
        | {
            "2. Latents, depth and noise": [
                [
                    create_path_node(amount=0.1),
                    create_refine_node(vae="@vae"),
                    create_node("noise", "SplatentSceneNoise", scene="@fit", cameras="@path"),
                ]
            ],
            "3. Sample": [
                [*create_checkpoint_nodes(_PAINTING_PROMPT), *create_controlnet_nodes()],
                [
                    create_node("guider", "CFGGuider", model="@model", **_CONTROL_LINKS, cfg=6),
                    create_node("method", "KSamplerSelect", sampler_name="euler"),
                    create_node("sigmas", "BasicScheduler", model="@model", denoise=0.5),
                    create_custom_sampler_node(),
                ],
            ],
            "4. Video": [[create_decode_node("@sampler"), *create_video_nodes("img2img_depth")]],
        },
    ),
    "inpaint_holes": Plan(
        "A wide lens shows what no photo saw. One frame's holes are inpainted, and that frame joins the scene, so they "
        "stay filled along the path. Pick Cameras' `start` chooses the frame.\n\n"
        "**More holes:** wire Add Views to a Save Scene and run. Then put a Load Scene with that file in the place of "
        "the fit, and pick another frame. Frames that are inpainted together would disagree.",
        SCENE_GROUP
        | {
            "2. A frame with holes": [
                [
                    create_path_node(motion="spiral", fov=65),
                    _PICK_CAMERA,
                    create_refine_node(cameras="@pick", vae="@vae"),
                ]
            ],
            "3. Inpaint it and add it": [
                [
                    *create_checkpoint_nodes("a photo of a table in a brick courtyard"),
                    create_node("grow", "GrowMask", mask="@refine.2", expand=8),
                    create_node("masked", "SetLatentNoiseMask", samples="@refine", mask="@grow"),
                    create_node("holes", "MaskPreview", mask="@grow"),
                ],
                [
                    create_sampler_node(
                        positive="@positive", negative="@negative", latent_image="@masked", cfg=6, denoise=0.9
                    ),
                    _DECODE_FRAME,
                    _ADD_VIEWS,
                ],
            ],
            "4. Video": [create_render_nodes("inpaint_holes", "@add", fps=12)],
        },
    ),
    "repair_frame": Plan(
        "Far from the photos, a frame is smeared and has holes. An image-edit model, FLUX.2 klein, repairs one frame "
        "from its render and the nearest photo. That frame joins the scene, so the repair stays along the path.\n\n"
        "Pick Cameras' `start` chooses the frame. If **Before and after** shows that anything has moved, try another "
        "`noise_seed`.",
        {
            "1. Photos to a scene": [[create_vae_node(models.FLUX2_VAE), LOAD_VIEWS, create_fit_node()]],
            "2. A frame to repair": [
                [
                    create_path_node(motion="spiral", fov=65),
                    _PICK_CAMERA,
                    create_refine_node(cameras="@pick", vae="@vae", fill="grey"),
                ]
            ],
            "3. Repair it and add it": create_edit_model_columns(),
            "4. Video": [create_render_nodes("repair_frame", "@add", fps=12)],
        },
    ),
    "restyle": Plan(
        "The photos are sampled once and become the scene's references. After that, any path has the new look with no "
        "sampling.\n\n**To sample only a few views:** wire Load Views' cameras to a Pick Cameras, and that to both "
        "Reference Refine and Repaint Scene.",
        SCENE_GROUP
        | {
            "2. Restyle the photos": [
                [create_refine_node(cameras="@load.1", vae="@vae"), *create_checkpoint_nodes(_PAINTING_PROMPT)],
                [
                    *create_controlnet_nodes(),
                    create_sampler_node(**_CONTROL_LINKS, latent_image="@refine", cfg=6, denoise=0.45),
                ],
            ],
            "3. Fly anywhere": [
                [
                    create_node("repaint", "SplatentRepaintScene", scene="@fit", latent="@sampler", vae="@vae"),
                    create_path_node(scene="@repaint", frames=96),
                ],
                create_render_nodes("restyle", "@repaint", fps=12),
            ],
        },
    ),
}
