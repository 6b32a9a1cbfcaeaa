"""The shipped workflows, opened and run in a 1280×800 browser window."""

import json
import struct

import av
import numpy as np
import pytest
import torch
from PIL import Image
from pillow_heif import register_heif_opener
from support.audio import measure_tone_start, write_video_with_tone
from support.comfy_server import ROOT
from support.templates import TEMPLATE_NAMES, VIEWPORT, decode_frames, load_workflow

from splatent_core.formats.splats.files import read_splats
from splatent_core.ops.images import crop_centre

each_template = pytest.mark.parametrize("name", TEMPLATE_NAMES)
FRAME_COUNTS = {"stabilise": 121, "one_photo_move": 5, "uni3c": 5, "reshoot": 5}
"""Of each shrunk template's result, where it is not 2."""
RESULT_SUFFIXES = {
    "baked_splat": [".ply"],
    "blender": [".glb", ".gltf", ".json", ".glb"],
    "data_set": [".png", ".txt"] * 2,
    "frame_a_shot": [".png"] * 2,
}
"""In path order, where the result is not one video."""
SIDEBAR_WIDTH, TOOLBAR_BOTTOM = 60, 95


def compute_autocorrelation(frames):
    """Horizontal autocorrelation at a lag of 8 pixels (one latent pixel): about 0 for raw or decoded noise."""
    frames = frames - frames.mean((1, 2), keepdims=True)
    return (frames[:, :, 8:] * frames[:, :, :-8]).mean() / frames.var()


def get_inputs(prompt, class_type):
    return next(node["inputs"] for node in prompt.values() if node["class_type"] == class_type)


@each_template
def test_workflow_has_a_thumbnail_notes_groups_and_model_links(name):
    workflow = load_workflow(name)
    assert (ROOT / f"workflows/splatent_{name}.jpg").is_file() and workflow["groups"]
    assert f"`splatent_{name}`" in (ROOT / "docs/workflows.md").read_text()
    (note,) = (node["widgets_values"][0] for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    for node in workflow["nodes"]:
        if node["type"].endswith(("Loader", "LoaderSimple", "LoadRefiner", "Model", "ModelOnly")):
            (model,) = node["properties"]["models"]
            assert model["name"] == node["widgets_values"][0] and model["url"].startswith("https://huggingface.co/")
            assert model["url"] in note


@each_template
def test_workflow_uses_the_default_amount_and_a_built_in_source(name):
    prompt = load_workflow(name, "workflows/api")
    assert all(node["inputs"].get("amount", 1) == 1 for node in prompt.values()) or name == "img2img_depth"
    (source,) = (node["inputs"]["folder"] for node in prompt.values() if "folder" in node["inputs"])
    assert source.endswith("(built in)")


def test_the_docs_list_every_node(server):
    table = (ROOT / "docs/workflows.md").read_text().partition("## Nodes")[2].partition("##")[0]
    schemas = (schema for name, schema in server.call_api("/object_info").items() if name.startswith("Splatent"))
    assert [schema["display_name"] for schema in schemas if schema["display_name"] not in table] == []


def test_the_quick_start_is_listed_first_and_runs_from_its_card(editor):
    page = editor.page
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_text("ComfyUI-Splatent").first.click()
    cards = page.locator("[data-testid^=template-workflow-splatent]")
    cards.nth(2).wait_for()
    assert cards.first.get_attribute("data-testid").endswith("quick_start")
    cards.first.click()
    page.wait_for_function("app.graph.findNodesByType('SplatentLoadViews').length")
    cards.first.wait_for(state="hidden")
    assert not page.evaluate("app.canvas.low_quality")
    editor.shrink_graph()
    editor.set_widgets(seed=5)
    page.evaluate("app.api.addEventListener('b_preview_with_metadata', () => (window.hasPreview = true))")
    page.evaluate("app.api.addEventListener('execution_success', () => (window.hasSucceeded = true))")
    page.get_by_test_id("queue-button").click()
    page.wait_for_function("window.hasSucceeded", timeout=300_000, polling=100)
    assert (
        page.evaluate("window.hasPreview") and get_inputs(editor.export_prompt(), "SplatentFitGaussians")["seed"] == 5
    )


@each_template
def test_template_opens_readable_and_runs_without_overlaps(editor, name):
    editor.open_template(name)
    left, top, right, bottom = np.array(list(editor.get_node_bounds().values())).T
    assert not editor.page.evaluate("app.canvas.low_quality") and editor.list_overlaps() == []
    assert left.min() > SIDEBAR_WIDTH and top.min() > TOOLBAR_BOTTOM
    assert right.max() < VIEWPORT["width"] and bottom.max() < VIEWPORT["height"]
    exported, prompt = editor.export_prompt(), load_workflow(name, "workflows/api")
    for node in (*exported.values(), *prompt.values()):
        node["inputs"].pop("viewport_state", None)  # It is empty until the 3D viewer has loaded.
    assert exported == prompt
    editor.shrink_graph()
    paths = editor.run_graph()
    editor.wait_for_previews()
    assert editor.list_overlaps() == []
    assert [path.suffix for path in paths] == RESULT_SUFFIXES.get(name, [".mp4"])
    if "SplatentBakeSplat" in json.dumps(prompt):
        assert 500 < len(read_splats(paths[-1])) <= 1000
        return
    frames = np.concatenate([decode_frames(path) for path in paths if path.suffix != ".txt"])
    assert len(frames) == FRAME_COUNTS.get(name, 2)
    # Models with random weights output noise, so check their input frames instead.
    if any(word in json.dumps(prompt) for word in ("Sampler", "GridRefine")):
        source = "Splat Latent Camera" if name == "paper" else "Reference Refine"
        frames = 255 * editor.evaluate_outputs((source, "IMAGE"))[0].numpy()
    assert frames.std() > 15 and compute_autocorrelation(frames) > 0.1


def test_a_saved_copy_of_a_template_keeps_the_users_zoom(editor):
    editor.open_template("uni3c")
    script = """async () => {
        const workflow = app.graph.serialize();
        workflow.extra.ds = {scale: 0.3, offset: [0, 0]};
        await app.loadGraphData(workflow);
        return ["splatent_template" in workflow.extra, app.canvas.ds.scale];
    }"""
    assert editor.page.evaluate(script) == [False, 0.3]


def test_a_video_over_100_mb_is_flown_through_and_stabilised_with_its_audio(editor, dense_views, tmp_path):
    path, padding_size = tmp_path / "walk.mp4", 101 << 20
    write_video_with_tone(path, dense_views.photos, frame_rate=10, tone_start=0.35)
    with path.open("ab") as file:
        file.write(struct.pack(">I4s", padding_size, b"free").ljust(padding_size, b"\0"))
    editor.open_small_template("phone_video", "Drop a video on Load Views and press **Run**")
    editor.drop_files("Load Views", path)
    assert len(decode_frames(*editor.run_graph())) == 2
    editor.open_small_template("stabilise", "Raise `smoothing` for a steadier move, with no new fit")
    editor.set_widgets("Load Views", folder=path.name)
    for smoothing in (0.25, 1):
        editor.set_widgets("Source Cameras", smoothing=smoothing)
        (result,) = editor.run_graph()
        assert len(decode_frames(result)) == 8 and measure_tone_start(result) == pytest.approx(0.35, abs=0.002)
    assert editor.is_cached("Fit Latent Gaussians")
    editor.open_small_template("reshoot", "Source Cameras' `start_time` picks which five")
    editor.set_widgets("Load Views", folder=path.name)
    editor.set_widgets("Source Cameras", start_time=0.2)
    assert measure_tone_start(*editor.run_graph()) == pytest.approx(0.15, abs=0.002)


def test_few_photos_takes_rotated_heic_and_mixed_sizes(editor, dense_views, tmp_path):
    register_heif_opener()
    photos = [Image.fromarray(photo.numpy()) for photo in dense_views.photos[:3]]
    exif = Image.Exif()
    exif[0x0112] = 6
    photos[0].transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    photos[1].resize((240, 160)).save(tmp_path / "b.HEIC", format="HEIF")
    photos[2].crop((120, 0, 360, 320)).save(tmp_path / "c.png")
    editor.open_small_template("few_photos", "Drop your photos on Load Photos")
    editor.drop_files("Load Photos", *(tmp_path / name for name in ("a.jpg", "b.HEIC", "c.png")))
    (batch,) = editor.evaluate_outputs(("Load Photos", "IMAGE"))
    photos[2] = photos[2].crop((120, 80, 360, 240))
    expected = np.stack([photo.resize(batch.shape[2:0:-1]) for photo in photos])
    assert np.abs(255 * batch.numpy() - expected).mean((1, 2, 3)).max() < 8


@pytest.mark.parametrize("name", ["one_photo_move", "reshoot"])
def test_vace_gets_grey_under_its_whole_mask_at_16_fps(editor, name):
    editor.open_template(name)
    prompt = editor.export_prompt()
    sampler, vace = get_inputs(prompt, "KSampler"), get_inputs(prompt, "WanVaceToVideo")
    assert (sampler["sampler_name"], sampler["steps"], sampler["cfg"]) == ("uni_pc", 4, 1)
    assert "CausVid" in prompt[prompt[sampler["model"][0]]["inputs"]["model"][0]]["inputs"]["lora_name"]
    editor.shrink_graph()
    editor.set_widgets("Camera Move" if name == "one_photo_move" else "Source Cameras", fov=100)
    outputs = [(prompt[vace[key][0]]["_meta"]["title"], 0) for key in ("control_video", "control_masks")]
    outputs += [("Reference Refine", "IMAGE"), ("Reference Refine", "holes")]
    control, masks, frames, holes = editor.evaluate_outputs(*outputs)
    assert 0 < holes.sum() < masks.sum() < masks.numel() and (control[masks == 1] - 0.5).abs().max() < 0.005
    assert torch.equal(control[masks == 0], frames[masks == 0])
    with av.open(max(editor.server.base.glob(f"output/splatent/{name}_*"))) as container:
        assert container.streams.video[0].average_rate == 16


def test_uni3c_steers_the_sampler(editor):
    editor.open_small_template("uni3c")
    (steered,) = editor.evaluate_outputs(("KSampler", "LATENT"))
    editor.set_widgets("Apply Uni3C", strength=0)
    (unsteered,) = editor.evaluate_outputs(("KSampler", "LATENT"))
    assert (steered["samples"] - unsteered["samples"]).abs().mean() > 0.01


def test_a_repaired_frame_joins_the_scene(editor):
    editor.open_small_template("repair_frame")
    photo, photos, before, repaired = editor.evaluate_outputs(
        ("Nearest Photo", "IMAGE"), ("Load Views", "IMAGE"), ("Reference Refine", "IMAGE"), ("VAE Decode", "IMAGE")
    )
    assert any(torch.equal(photo[0], candidate) for candidate in photos)
    after = torch.tensor(decode_frames(max(editor.server.base.glob("output/splatent/repair_frame_*")))[:1]) / 255
    after = crop_centre(after.movedim(-1, 1), before.shape[2:0:-1]).movedim(1, -1)
    assert (after - repaired).abs().mean() < (after - before).abs().mean()
