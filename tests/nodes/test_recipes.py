"""Follows the instructions in the templates' notes and in the help pages, in a browser."""

import pytest
import torch
from PIL import Image
from support.browser import open_graph
from support.comfy_server import ROOT, VAE_FILE, Graph
from support.templates import decode_frames

from splatent_core.direct.upright import VIEWER_DISTANCE
from splatent_core.formats.splats.files import read_splats

FIT, REFINE = "Fit Latent Gaussians", "Reference Refine"


@pytest.mark.parametrize("name", ["quick_start", "phone_video"])
def test_no_gpu_note_needs_no_vae_file(editor, name):
    editor.open_small_template(name, "Wire Reference Refine's IMAGE to Create Video and unplug `vae`")
    editor.set_widgets("Load VAE", vae_name="not downloaded.safetensors")
    editor.connect_sockets(REFINE, "IMAGE", "Create Video", "images")
    editor.remove_link(REFINE, "vae")
    assert decode_frames(*editor.run_graph()).std() > 15
    editor.set_widgets("Camera Path", frames=3)
    assert len(decode_frames(*editor.run_graph())) == 3 and editor.is_cached(FIT)


def test_reshoot_takes_a_camera_move_and_runs_without_its_lora(editor):
    editor.open_small_template("reshoot", "add Camera Move, connect the scene, set `video_model` to Wan 480p, and wire")
    move = editor.add_node("SplatentCameraMove", video_model="Wan 480p", frames=9, width=96, height=64)
    editor.connect_sockets(FIT, "scene", move, "scene")
    editor.connect_sockets(move, "cameras", REFINE, "cameras")
    assert "Bypass Load LoRA (Ctrl+B), and set `steps` to 20 and `cfg` to 6" in editor.get_note()
    editor.select_node("Load LoRA")
    editor.page.keyboard.press("Control+b")
    editor.set_widgets("KSampler", steps=20, cfg=6)
    assert "lora_name" not in str(editor.export_prompt()) and len(decode_frames(*editor.run_graph())) == 9


def test_one_photo_move_takes_a_dropped_photo_and_a_known_lens(editor):
    editor.open_small_template("one_photo_move", "If you know the lens, set `fov` in Views from Depth")
    editor.drop_files("Load Photos", editor.server.base / "input/my_photo.png")
    results = []
    for fov in (0, 90):
        editor.set_widgets("Views from Depth", fov=fov)
        results += editor.evaluate_outputs((REFINE, "IMAGE"))
    first_error, last_error = (results[0] - results[1]).abs().mean((1, 2, 3))[[0, -1]]
    assert first_error < 0.01 < last_error


def test_restyle_samples_only_the_picked_views(editor):
    editor.open_small_template("restyle", "to a Pick Cameras, and that to both Reference Refine and Repaint Scene")
    pick = editor.add_node("SplatentPickCameras", count=2)
    editor.connect_sockets("Load Views", "cameras", pick, "cameras")
    for title in (REFINE, "Repaint Scene"):
        editor.connect_sockets(pick, "cameras", title, "cameras")
    assert len(editor.evaluate_outputs(("KSampler", "LATENT"))[0]["samples"]) == 2


def test_inpaint_holes_continues_from_a_saved_scene(editor):
    editor.open_small_template("inpaint_holes", "wire Add Views to a Save Scene and run. Then put a Load Scene")
    (holes,) = editor.evaluate_outputs((REFINE, "holes"))
    editor.connect_sockets("Add Views", "scene", editor.add_node("SplatentSaveScene"), "scene")
    (path,) = (path for path in editor.run_graph() if path.suffix == ".safetensors")
    load = editor.add_node("SplatentLoadScene", file=path.relative_to(editor.server.base / "output").as_posix())
    for title in ("Camera Path", REFINE, "Add Views"):
        editor.connect_sockets(load, "scene", title, "scene")
    assert editor.evaluate_outputs((REFINE, "holes"))[0].sum() < 0.5 * holes.sum()


def test_paper_runs_with_its_exact_recipe(editor):
    editor.open_small_template("paper", "set `preset` to `paper` and `input_gain` to 1")
    editor.set_widgets(preset="paper", input_gain=1)
    editor.server.run_node("ProbePaperSteps", steps=20)
    try:
        assert len(decode_frames(*editor.run_graph())) == 2
    finally:
        editor.server.run_node("ProbePaperSteps", steps=10_000)


def test_baked_splat_takes_one_object(editor):
    editor.open_small_template("baked_splat", "put Set Subject before Bake Splat, and turn on its `isolate`")
    subject = editor.add_node("SplatentSetSubject", isolate=True)
    editor.connect_sockets(FIT, "scene", subject, "scene")
    editor.connect_sockets(subject, "scene", "Bake Splat", "scene")
    editor.shrink_graph()
    means = read_splats(*editor.run_graph()).means
    assert means.norm(dim=1).quantile(0.99) < VIEWER_DISTANCE  # The courtyard's walls are behind the cameras.


def test_data_set_isolates_its_subject_and_keeps_earlier_files(editor):
    editor.open_small_template("data_set", "For a plain background, turn on Set Subject's `isolate`")
    editor.set_widgets("Set Subject", isolate=True)
    editor.shrink_graph()
    for background, level in (("white", 255), ("black", 0)):
        editor.set_widgets("Set Subject", background=background)
        image, caption, *_ = editor.run_graph()
        assert decode_frames(image)[0, 0, 0].tolist() == [level] * 3 and caption.read_text().startswith("azimuth")


def test_turntable_saves_alpha_and_follows_a_mask_of_the_first_photo(editor):
    editor.open_small_template("turntable", "wire Reference Refine's IMAGE to a Save Image, and mute Save Video")
    editor.set_widgets("Set Subject", background="transparent")
    editor.connect_sockets(REFINE, "IMAGE", editor.add_node("SaveImage"), "images")
    editor.select_node("Save Video")
    editor.page.keyboard.press("Control+m")
    assert [Image.open(path).getextrema()[3] for path in editor.run_graph()] == [(0, 255)] * 2
    assert "that mask, and Load Views' cameras through Pick Cameras" in editor.get_note()
    (default_alpha,) = editor.evaluate_outputs((REFINE, "alpha"))
    mask = torch.zeros(1, 64, 96)
    mask[:, 18:36, 39:57] = 1  # In place of Remove Background, whose model is not available.
    torch.save(mask, editor.server.base / "input/subject_mask.pt")
    editor.connect_sockets(editor.add_node("ProbeLoad", name="subject_mask.pt"), 0, "Set Subject", "mask")
    editor.connect_sockets("Load Views", "cameras", pick := editor.add_node("SplatentPickCameras"), "cameras")
    editor.connect_sockets(pick, "cameras", "Set Subject", "cameras")
    (alpha,) = editor.evaluate_outputs((REFINE, "alpha"))
    assert alpha.max() > 0.9 and (alpha - default_alpha).abs().mean() > 0.02


class RecipeGraph(Graph):
    """A fitted scene. The page fills in the widgets that a recipe does not name."""

    def __init__(self):
        self.vae = self.add_node("VAELoader", vae_name=VAE_FILE)()
        self.load = self.add_node("SplatentLoadViews", folder="four views", max_side=64)
        self.scene = self.add_fit(self.load())
        self.path = {"scene": self.scene, "cameras": self.add_path(self.scene)}

    def add_fit(self, views, **inputs):
        return self.add_node("SplatentFitGaussians", views=views, **({"preset": "fast"} | inputs))()

    def add_path(self, scene):
        return self.add_node("SplatentCameraPath", scene=scene, frames=2)()

    def add_frames(self, scene):
        return self.add_node("SplatentReferenceRefine", scene=scene, cameras=self.add_path(scene))(1)

    def add_sampler(self, latent):
        prompt, model = self.add_node("ProbePrompt", width=768)(), self.add_node("ProbeModel", family="SD15")()
        links = {"model": model, "positive": prompt, "negative": prompt, "latent_image": latent}
        return self.add_node("KSampler", **links, steps=1, denoise=0.05)()

    def add_repaint(self, encoder, scene):
        return self.add_node("SplatentRepaintScene", scene=scene, latent=self.add_sampler(encoder(1)), vae=self.vae)()


def fit_with_moge(graph):
    model = graph.add_node("LoadMoGeModel", model_name="moge_2_vitl_normal_fp16.safetensors")()
    depth = graph.add_node("MoGeInference", moge_model=model, image=graph.load(2), resolution_level=0)()
    return graph.add_frames(graph.add_fit(graph.load(), depth=depth))


def mask_encode_and_repaint(graph):
    mask = graph.add_node("SolidMask", value=0)()
    views = graph.add_node("SplatentMaskViews", views=graph.load(), mask=mask)()
    encoder = graph.add_node("SplatentEncodeLatents", views=views, vae=graph.vae)
    return graph.add_frames(graph.add_repaint(encoder, graph.add_fit(encoder())))


def encode_scene_and_repaint(graph):
    encoder = graph.add_node("SplatentEncodeScene", scene=graph.scene, vae=graph.vae)
    return graph.add_frames(graph.add_repaint(encoder, encoder()))


def erase_inpaint_and_encode(graph):
    camera = graph.add_node("SplatentPickCameras", cameras=graph.load(1))()
    mask = graph.add_node("SolidMask", value=0, width=64, height=40)()
    patch = graph.add_node("SolidMask", width=12, height=12)()
    mask = graph.add_node("MaskComposite", destination=mask, source=patch, x=26, y=10, operation="add")()
    scene = graph.add_node("SplatentEraseObject", scene=graph.scene, cameras=camera, mask=mask)()
    refine = graph.add_node("SplatentReferenceRefine", scene=scene, cameras=camera, vae=graph.vae)
    latent = graph.add_sampler(graph.add_node("SetLatentNoiseMask", samples=refine(), mask=refine(2))())
    images = graph.add_node("VAEDecode", samples=latent, vae=graph.vae)()
    scene = graph.add_node("SplatentAddViews", scene=scene, cameras=camera, images=images, steps=2)()
    scene = graph.add_node("SplatentEncodeScene", scene=scene, vae=graph.vae)()
    latent = graph.add_node("SplatentSplatCamera", scene=scene, cameras=graph.path["cameras"])()
    return graph.add_node("SplatentDecode", latent=graph.add_sampler(latent), vae=graph.vae)()


def import_splat_file(graph):
    file = graph.add_node("SplatToFile3D", splat=graph.add_node("SplatentSceneToSplat", scene=graph.scene)())()
    return graph.add_frames(
        graph.add_node("SplatentSceneFromSplat", splat=graph.add_node("File3DToSplat", model_3d=file)())()
    )


def condition_wan_camera(graph):
    camera, prompt = graph.add_node("SplatentWanCamera", **graph.path), graph.add_node("ProbePrompt", width=4096)()
    links = {"camera_conditions": camera(), "width": camera(1), "height": camera(2), "length": camera(3)}
    vae = graph.add_node("VAELoader", vae_name="wan_2.1_vae.safetensors")()
    graph.add_node(
        "ProbeSave",
        value=graph.add_node("WanCameraImageToVideo", positive=prompt, negative=prompt, vae=vae, **links)(2),
    )
    return graph.add_frames(graph.scene)


def crop_twice_and_set_subject(graph):
    scene = graph.add_node("SplatentCropScene", scene=graph.scene)()
    crop = graph.add_node("SplatentCropScene", scene=scene, width=0.1, height=0.1, depth=0.1, right=0.4, invert=True)
    graph.add_node("PreviewImage", images=crop(1))
    return graph.add_frames(graph.add_node("SplatentSetSubject", scene=crop())())


def create_training_data_set(graph):
    dome = graph.add_node("SplatentCameraDome", scene=graph.scene, azimuth_count=2, elevation_count=1)
    frames = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=dome())(1)
    images = graph.add_node("RebatchImages", images=frames, batch_size=1)()
    texts = graph.add_node("StringConcatenate", string_a="trigger, ", string_b=dome(1))()
    clip = graph.add_node("CLIPLoader", clip_name="qwen_3_4b.safetensors")()
    data_set = graph.add_node("MakeTrainingDataset", images=images, vae=graph.vae, clip=clip, texts=texts)
    graph.add_node("ProbeSave", value=data_set(1))
    return images


HELP_RECIPES = [
    ("CropScene", "Chain several to cut more. Set Subject after it", crop_twice_and_set_subject),
    ("CameraDome", "or to Make Training Dataset", create_training_data_set),
    ("FitGaussians", "MoGe or any other depth model on the IMAGE output of Load Views", fit_with_moge),
    ("MaskViews", "Put it before Encode Latents", mask_encode_and_repaint),
    ("EncodeScene", "for a sampler and Repaint Scene", encode_scene_and_repaint),
    ("EraseObject", "inpaint it, and keep the result with Add Views", erase_inpaint_and_encode),
    ("SceneFromSplat", "such as one from Get Splat", import_splat_file),
    ("WanCamera", "all for WanCameraImageToVideo", condition_wan_camera),
]


def test_help_page_recipes_give_frames(editor):
    graph = RecipeGraph()
    for node_name, recipe, add_nodes in HELP_RECIPES:
        assert recipe in " ".join((ROOT / f"web/docs/Splatent{node_name}/en.md").read_text().split())
        graph.add_node("SaveImage", images=add_nodes(graph), filename_prefix=f"recipes/{node_name}")
    open_graph(editor.page, graph, "recipes")
    paths = editor.run_graph()
    for node_name, _, _ in HELP_RECIPES:
        frames = [decode_frames(path) for path in paths if path.name.startswith(node_name)]
        assert len(frames) == 2 and frames[0].std() > 10, node_name
