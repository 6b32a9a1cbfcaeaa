"""Workflows that turn a capture into frames, with no diffusion model."""

from .models import DEPTH_ANYTHING
from .plan import (
    SCENE_GROUP,
    Plan,
    create_decode_node,
    create_fit_node,
    create_node,
    create_path_node,
    create_refine_node,
    create_render_nodes,
    create_vae_node,
    create_video_loader_node,
    create_video_nodes,
)

_NO_GPU_NOTE = (
    "**No GPU?** The VAE takes seconds a frame. Wire Reference Refine's IMAGE to Create Video and unplug `vae`."
)
_FILMING_NOTE = (
    "**Filming:** walk slowly around a subject that keeps still, for 10 to 60 seconds. Do not turn on the spot. "
    "Glass, shine and blank walls cannot be tracked."
)

PLANS = {
    "quick_start": Plan(
        "Press **Run**. The demo scene is built in, and any VAE works.\n\n"
        "**Your own capture:** drop a video, a folder, a zip or many photos on Load Views.\n\n"
        "**Next:** send the LATENT to a KSampler, `depth` to a ControlNet, or `holes` to Set Latent Noise Mask. "
        f"Changing the path never fits again.\n\n{_NO_GPU_NOTE}",
        SCENE_GROUP
        | {
            "2. Cameras to LATENT": [[create_path_node(), create_refine_node(vae="@vae")]],
            "3. Use it like any LATENT": [
                [create_node("decode", "VAEDecode", samples="@refine", vae="@vae"), *create_video_nodes("quick_start")]
            ],
        },
    ),
    "phone_video": Plan(
        f"Drop a video on Load Views and press **Run**.\n\n{_FILMING_NOTE}\n\n{_NO_GPU_NOTE}",
        {
            "1. Video to a scene": [[create_vae_node(), create_video_loader_node(), create_fit_node()]],
            "2. Fly through it": [
                [
                    create_path_node(frames=48),
                    create_node("plot", "SplatentPlotCameras", scene="@fit", cameras="@path"),
                ],
                [create_refine_node(vae="@vae"), create_decode_node("@refine")],
            ],
            "3. Video": [create_video_nodes("phone_video")],
        },
    ),
    "stabilise": Plan(
        "Drop a video on Load Views and press **Run**. The whole clip is shot again along a steadier path, frame for "
        "frame and with its sound.\n\nRaise `smoothing` for a steadier move, with no new fit. `max_side` is the longer "
        "side of the result: 1920 keeps full HD.\n\nThe camera must travel, and the scene must keep still. People and "
        "cars that move are left out.",
        {
            "1. Video to a scene": [[create_video_loader_node(max_side=1280), create_fit_node(preset="balanced")]],
            "2. A steadier move": [[create_node("path", "SplatentSourceCameras", scene="@fit")]],
            "3. Video": [create_render_nodes("stabilise", fps="@path.1", audio="@path.2")],
        },
    ),
    "few_photos": Plan(
        "Drop your photos on Load Photos and press **Run**. They may be of any size, and HEIC too.\n\n"
        "This is for photos that are too few, or too far apart, for Load Views to place. Depth Anything 3 guesses "
        "their cameras and depth. Where Load Views can place them, its cameras are more exact.",
        {
            "1. Photos to cameras and depth": [
                [
                    create_node("photos", "SplatentLoadPhotos"),
                    create_node("model", "LoadDA3Model", model_name=DEPTH_ANYTHING),
                    create_node("depth", "DA3Inference", da3_model="@model", image="@photos", mode="multiview"),
                ]
            ],
            "2. A scene": [[create_node("load", "SplatentViewsFromDepth", geometry="@depth"), create_fit_node()]],
            "3. Fly through it": [[create_path_node(motion="through", frames=96)], create_render_nodes("few_photos")],
        },
    ),
    "frame_a_shot": Plan(
        "1. Press **Run** once, to fill the viewer.\n2. Drag in the viewer to frame a shot.\n"
        "3. Press **Run** again for its sharp LATENT. The scene is not fitted again.\n\n"
        "The viewer shows the bare Gaussians, which are softer than the result.",
        SCENE_GROUP
        | {
            "2. Frame it": [
                [
                    create_node("splat", "SplatentSceneToSplat", scene="@fit"),
                    create_node("file", "SplatToFile3D", splat="@splat"),
                    create_node("viewer", "PreviewGaussianSplat", model_3d="@file", width=960, height=640),
                ]
            ],
            "3. Its LATENT": [
                [
                    create_node(
                        "path",
                        "SplatentCamerasFromViewer",
                        scene="@fit",
                        camera_info="@viewer.2",
                        model_3d_info="@viewer.1",
                        width="@viewer.3",
                        height="@viewer.4",
                    ),
                    create_refine_node(vae="@vae"),
                ],
                [
                    create_decode_node("@refine"),
                    create_node("save", "SaveImage", images="@decode", filename_prefix="splatent/shot"),
                ],
            ],
        },
    ),
}
