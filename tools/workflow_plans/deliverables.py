"""Workflows whose results go to other tools: a product shot, a splat, a Blender hand-off and a data set."""

from .plan import (
    LOAD_VIEWS,
    Plan,
    create_collapsed_node,
    create_fit_node,
    create_node,
    create_path_node,
    create_refine_node,
    create_video_nodes,
)

_SCENE_GROUP = {"1. Photos to a scene": [[LOAD_VIEWS, create_fit_node(preset="balanced")]]}
_SQUARE_SIZE = {"width": 1024, "height": 1024}
_MASK_NOTE = (
    "**The wrong thing is picked?** Take the first of Load Views' images with Get Image from Batch, and mask the "
    "subject in it, such as with Remove Background. Give Set Subject that mask, and Load Views' cameras through Pick "
    "Cameras."
)

PLANS = {
    "turntable": Plan(
        "Drop a video that goes all round a product on Load Views, and press **Run**. It turns alone on the "
        "`background` colour, over a soft `shadow`. No mask is needed.\n\n**PNGs with alpha:** type `transparent` as "
        "the `background`, wire Reference Refine's IMAGE to a Save Image, and mute Save Video (Ctrl+M).\n\n"
        f"{_MASK_NOTE}",
        _SCENE_GROUP
        | {
            "2. The product alone": [
                [
                    create_node("subject", "SplatentSetSubject", scene="@fit", isolate=True, shadow=0.6),
                    create_path_node(scene="@subject", frames=96, **_SQUARE_SIZE),
                ],
                [create_refine_node(scene="@subject")],
            ],
            "3. Video": [create_video_nodes("turntable", "@refine.1", fps=24)],
        },
    ),
    "baked_splat": Plan(
        "Drop a video or photos on Load Views, and press **Run**. Bake Splat goes on from the scene at the photos' "
        "full size. The PLY in `output/splatent` opens in SuperSplat and other splat viewers.\n\n"
        "**No GPU?** Set `quality` to draft.\n\n**One object:** put Set Subject before Bake Splat, and turn on its "
        "`isolate`.",
        _SCENE_GROUP
        | {
            "2. Bake it": [[create_node("bake", "SplatentBakeSplat", scene="@fit")]],
            "3. Save it": [
                [
                    create_node("file", "SplatToFile3D", splat="@bake", format="ply"),
                    create_node("save", "SaveGaussianSplat", model_3d="@file", filename_prefix="splatent/splat"),
                ]
            ],
        },
    ),
    "blender": Plan(
        "Drop a video that goes all round an object on Load Views, and press **Run**. Its splat, its mesh and an "
        "animated camera are saved in `output/splatent/blender`.\n\nIn Blender 5.3 or later, choose File > Import > "
        "glTF 2.0 and select the `.gltf` and both `.glb` files. They open upright and aligned. For a true scale, "
        f"give Set Subject the object's `length` in metres.\n\n{_MASK_NOTE}",
        _SCENE_GROUP
        | {
            "2. Bake the object": [
                [
                    create_node("subject", "SplatentSetSubject", scene="@fit", isolate=True),
                    create_node("bake", "SplatentBakeSplat", scene="@subject"),
                ]
            ],
            "3. Camera and splat": [
                [
                    create_path_node(scene="@subject", frames=96),
                    create_node(
                        "cameras",
                        "SplatentSaveCameras",
                        scene="@subject",
                        cameras="@path",
                        splat="@bake",
                        filename_prefix="splatent/blender/shot",
                    ),
                ]
            ],
            "4. Mesh": [
                [
                    create_collapsed_node("mesh", "SplatToMesh", splat="@bake", resolution=256),
                    create_node("save", "SaveGLB", mesh="@mesh", filename_prefix="splatent/blender/mesh"),
                ]
            ],
        },
    ),
    "data_set": Plan(
        "Drop a video that goes round a subject on Load Views, and press **Run**. Rings of views are saved in "
        "`output/splatent/data_set`, each with a caption of its azimuth, elevation and distance, for training a LoRA."
        f"\n\nFor a plain background, turn on Set Subject's `isolate`.\n\n{_MASK_NOTE}",
        _SCENE_GROUP
        | {
            "2. Rings of views": [
                [
                    create_node("subject", "SplatentSetSubject", scene="@fit"),
                    create_node("path", "SplatentCameraDome", scene="@subject", **_SQUARE_SIZE),
                ],
                [create_refine_node(scene="@subject")],
            ],
            "3. Images and captions": [
                [
                    create_node("list", "RebatchImages", images="@refine.1", batch_size=1),
                    create_node(
                        "save",
                        "SaveImageTextDataSetToFolder",
                        images="@list",
                        texts="@path.1",
                        folder_name="splatent/data_set",
                        mode="increment",
                    ),
                    create_node("preview", "PreviewImage", images="@refine.1"),
                ]
            ],
        },
    ),
}
