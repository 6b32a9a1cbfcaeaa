"""Uploads, node text, Load Scene's list and the 3D viewer, in Chromium, with the server's frontend and the newest."""

import os
import shutil
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch
from PIL import Image
from support.assertions import estimate_pixel_shift
from support.browser import (
    drop_files,
    get_node_expression,
    get_widget_expression,
    open_graph,
    open_template,
    queue_prompt,
    run_prompt,
    set_widget_value,
    switch_tab,
    wait_for_node_text,
    wait_for_outcome,
)
from support.comfy_server import ROOT, Graph, open_browser_page
from support.graphs import SceneGraph
from support.helpers import write_video
from support.video import move_index_to_front

from splatent_core.formats.scene_file import save_scene

NEWEST_FRONTEND = Path(os.environ.get("NEWEST_FRONTEND_DIR", ROOT / ".venv/newest_frontend"))
"""Where `run.py test` installs the newest `comfyui-frontend-package`."""
LOADER, FIT = get_node_expression("SplatentLoadViews"), get_node_expression("SplatentFitGaussians")
VIEWER = get_node_expression("PreviewGaussianSplat")
SOURCE, UPLOAD_BUTTON = get_widget_expression(LOADER, "folder"), get_widget_expression(LOADER, "upload")
WORKFLOW_ID_SCRIPT = """() => {
    const dispatch = app.api.dispatchCustomEvent.bind(app.api);
    let workflowId;
    app.api.dispatchCustomEvent = (type, detail) => {
        if (type == "promptQueueing") workflowId = app.rootGraph.id;
        if (detail?.prompt_id) detail.workflow_id = workflowId;
        return dispatch(type, detail);
    };
}"""
"""Adds the `workflow_id` that the newest frontend reads from a job's events, and that ComfyUI 0.30 does not send.
Without it, that frontend drops the outputs of a job that ends before the page has read the response to Run."""
NEWER_SERVER_SCRIPT = """() => {
    const dispatch = app.api.dispatchCustomEvent.bind(app.api);
    app.api.dispatchCustomEvent = (type, detail) => {
        if (detail?.output?.result) {
            const [filename, camera, model_3d_info] = detail.output.result;
            detail.output = {"3d": [{filename, type: "temp"}], camera_info: [camera], model_3d_info};
        }
        return dispatch(type, detail);
    };
}"""
"""Rewrites the viewer's results to the fields that ComfyUI 0.45 sends."""


@pytest.fixture(scope="module", params=["bundled", "newest"])
def frontend(request):
    if request.param == "newest" and not NEWEST_FRONTEND.exists():
        pytest.skip("`run.py test` installs the newest frontend")
    return request.param


@pytest.fixture(scope="module")
def page(server, frontend):
    directory = NEWEST_FRONTEND / "comfyui_frontend_package/static" if frontend == "newest" else None
    with open_browser_page(server, directory) as page:
        if frontend == "newest":
            page.evaluate(WORKFLOW_ID_SCRIPT)
        yield page


@pytest.fixture(autouse=True)
def isolated_input_directory(server):
    """Remove what a test adds to the input directory, as each test runs once for each frontend."""
    before = set(server.base.glob("input/*"))
    yield
    for path in set(server.base.glob("input/*")) - before:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def create_fit_graph():
    graph = Graph()
    views = graph.add_node("SplatentLoadViews", folder="four views", max_side=96)()
    scene = graph.add_node("SplatentFitGaussians", views=views, preset="fast", seed=0)()
    graph.add_node("SplatentSaveScene", scene=scene, filename_prefix="page/scene")
    return graph


def create_loader_graph():
    graph = Graph()
    graph.add_node("PreviewImage", images=graph.add_node("SplatentLoadViews", folder="four views", max_side=64)(2))
    return graph


def wait_until(page, expression, value):
    page.wait_for_function(f"value => {expression} == value", arg=value, timeout=60_000, polling=100)


def test_a_node_shows_its_whole_error_and_only_until_the_next_run(server, page, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "only.png")
    open_graph(page, create_fit_graph(), "error")
    assert run_prompt(page) == "execution_success"
    result = wait_for_node_text(page, FIT, "Fitted on .*")
    original_height = page.evaluate(f"{LOADER}.size[1]")
    drop_files(page, LOADER, tmp_path / "only.png")
    wait_until(page, f"{SOURCE}.value", "photos")
    assert run_prompt(page) == "execution_error"
    error = wait_for_node_text(page, LOADER, ".* found 1 in photos.* one_photo_move template.*")
    wait_for_node_text(page, FIT, "")
    widget = get_widget_expression(LOADER, "splatent_text")
    page.wait_for_function(f"{widget}.y + {widget}.paragraph.offsetHeight <= {LOADER}.size[1] && {widget}.y")
    line_counts = page.get_by_text(error).first.evaluate(
        """element => [...element.textContent.matchAll(/\\S+/g)].map(({index, 0: word}) => {
            const range = document.createRange();
            range.setStart(element.firstChild, index);
            range.setEnd(element.firstChild, index + word.length);
            return range.getClientRects().length;
        })"""
    )
    assert set(line_counts) == {1} and page.evaluate(f"{LOADER}.size[1]") > original_height + 45
    page.evaluate(f"{SOURCE}.value = 'four views'")  # No callback, as after a change upstream. Every node is cached.
    assert run_prompt(page) == "execution_success"
    wait_for_node_text(page, LOADER, "")
    assert wait_for_node_text(page, FIT, "Fitted on .*") == result
    assert page.evaluate(f"{LOADER}.size[1]") == original_height
    set_widget_value(page, FIT, "seed", 1)
    wait_for_node_text(page, FIT, "")


def test_the_remaining_time_shows_in_its_own_tab_and_ends_with_cancel(server, page):
    graph = SceneGraph().set_widgets(preset="paper")
    graph.add_node("SplatentSaveScene", scene=graph.scene, filename_prefix="page/scene")
    open_graph(page, graph, "bystander")
    open_graph(page, graph, "fitting")
    queue_prompt(page)
    try:
        wait_for_node_text(page, FIT, r"Fitting on .*\nAbout \S+ (s|min|h) left")
        switch_tab(page, "bystander")
        page.evaluate("new Promise(done => app.api.addEventListener('splatent.text', () => setTimeout(done)))")
        assert wait_for_node_text(page, FIT, ".*") == ""
        switch_tab(page, "fitting")
        wait_for_node_text(page, FIT, "Fitting on .*")
    finally:
        server.call_api("/interrupt", {})
    assert wait_for_outcome(page) == "execution_interrupted"
    wait_for_node_text(page, FIT, "")


def test_a_job_from_the_api_puts_no_text_on_the_page(server, page):
    open_graph(page, create_fit_graph(), "idle")
    page.evaluate(
        """() => {
            window.apiText = undefined;
            app.api.addEventListener("splatent.text", ({detail}) => (window.apiText ||= detail.text));
        }"""
    )
    prefix = f"api/{len([*server.base.glob('output/api/*')])}"
    server.call_api("/prompt", {"prompt": create_fit_graph().set_widgets(filename_prefix=prefix)})
    page.wait_for_function("window.apiText", polling=100)  # With no client id, ComfyUI sends events to every page.
    page.evaluate("app.api.fetchApi('/jobs')")  # The page's own request for the job is answered before this one.
    assert not page.evaluate("app.graph.nodes.some(node => node.widgets.some(({name}) => name.includes('text')))")


def test_load_scene_lists_a_scene_as_soon_as_it_is_saved(server, page):
    graph = create_fit_graph().set_widgets(filename_prefix=f"listed/{len([*server.base.glob('output/listed/*')])}")
    graph.add_node("SplatentLoadScene", file="(no saved scenes yet)")
    open_graph(page, graph, "scenes")
    assert run_prompt(page) == "execution_success"
    saved_name = wait_for_node_text(page, get_node_expression("SplatentSaveScene"), "Saved as .*").split()[-1]
    widget = get_widget_expression(get_node_expression("SplatentLoadScene"), "file")
    wait_until(page, f"{widget}.options.values.includes('{saved_name}')", True)
    assert page.evaluate(f"{widget}.value").endswith(".safetensors")


def test_dropped_and_chosen_files_upload_without_overwriting(server, page, colmap_project, tmp_path):
    open_graph(page, create_loader_graph(), "uploads")
    input_directory, large_file = server.base / "input", tmp_path / "照片 my_video.mp4"
    large_file.write_bytes(bytes(101 << 20))
    (input_directory / large_file.name).write_text("mine")

    def wait_for_source(name):
        wait_until(page, f"{SOURCE}.value", name)
        return input_directory / name

    drop_files(page, LOADER, colmap_project)
    model_file = "sparse/0/images.txt"
    assert (wait_for_source("project") / model_file).read_text() == (colmap_project / model_file).read_text()
    drop_files(page, LOADER, *colmap_project.glob("images/*"))
    assert len(list(wait_for_source("photos").iterdir())) == 4
    with page.expect_file_chooser() as chooser:
        page.evaluate(f"{UPLOAD_BUTTON}.callback()")
    chooser.value.set_files(large_file)
    assert wait_for_source("照片 my_video (2).mp4").stat().st_size == 101 << 20
    assert (input_directory / large_file.name).read_text() == "mine"
    (tmp_path / "notes.txt").write_text("text")
    drop_files(page, LOADER, tmp_path / "notes.txt")
    page.get_by_text("notes.txt is not a photo, a video, a zip").first.wait_for()
    assert page.evaluate(f"{SOURCE}.value") == "照片 my_video (2).mp4"


def test_a_truncated_video_with_a_colon_in_its_name_uploads_and_is_refused(server, page, views, tmp_path):
    write_video(tmp_path / "a.mp4", [photo.numpy() for photo in views.photos], options={"g": "1"})
    data = move_index_to_front((tmp_path / "a.mp4").read_bytes())
    open_graph(page, create_loader_graph(), "truncated")
    with page.expect_file_chooser() as chooser:
        page.evaluate(f"{UPLOAD_BUTTON}.callback()")
    chooser.value.set_files({"name": "12:30.mp4", "mimeType": "video/mp4", "buffer": bytes(data[: len(data) // 2])})
    wait_until(page, f"{SOURCE}.value", "12_30.mp4")
    assert run_prompt(page) == "execution_error"
    wait_for_node_text(page, LOADER, r"12_30.mp4 cannot be read as a video: it is cut short, with \S+ s of its 3.0 s.*")


@pytest.fixture
def start_held_upload(page, colmap_project):
    """A function that drops a capture, and returns the route of its request, which waits for `continue_`."""
    routes = []
    page.route("**/splatent/upload", lambda route: routes.append(route))

    def start_upload():
        drop_files(page, LOADER, colmap_project)
        while not routes:
            page.wait_for_timeout(50)
        return routes.pop()

    yield start_upload
    page.unroute("**/splatent/upload")


def test_an_upload_is_cancelled_by_its_button_or_by_a_newer_choice(server, page, start_held_upload):
    open_graph(page, create_loader_graph(), "cancelling")
    actions = (
        lambda: page.evaluate(f"{UPLOAD_BUTTON}.callback()"),
        lambda: set_widget_value(page, LOADER, "folder", "demo (built in)"),
        start_held_upload,
    )
    for action in actions:
        request = start_held_upload().request
        assert page.evaluate(f"{UPLOAD_BUTTON}.label") == "cancel the upload (0%)"
        with page.expect_event("requestfailed", lambda failed, request=request: failed == request):
            newer_route = action()
    assert page.evaluate(f"{SOURCE}.value") == "demo (built in)"
    newer_route.continue_()
    wait_until(page, f"{SOURCE}.value", "project")
    assert page.evaluate(f"{UPLOAD_BUTTON}.label").startswith("upload") and not any(server.base.glob("input/project *"))


def test_run_waits_for_an_upload_and_a_tab_keeps_its_own(server, page, start_held_upload):
    workflow_id = uuid4()  # Two results of one workflow have the same id.
    open_graph(page, create_loader_graph(), "other", workflow_id)
    open_graph(page, create_loader_graph(), "waiting", workflow_id)
    route = start_held_upload()
    queue_prompt(page)
    page.get_by_text("The run starts when the upload ends.").first.wait_for()
    with page.expect_request("**/prompt") as prompt:
        route.continue_()
    assert prompt.value.post_data_json["prompt"]["1"]["inputs"]["folder"] == "project"
    assert wait_for_outcome(page) == "execution_success"
    route = start_held_upload()
    switch_tab(page, "other")
    with page.expect_event("requestfinished", lambda request: request == route.request):
        route.continue_()
    assert page.evaluate(f"{SOURCE}.value") == "four views"
    switch_tab(page, "waiting")
    wait_until(page, f"{SOURCE}.value", "project (2)")


def test_missing_models_panel_lists_the_paper_checkpoint(server, page):
    file = server.base / "models/diffusion_models/splatent_checkpoint.pkl"
    file.rename(file.with_suffix(".away"))
    try:
        page.evaluate("app.refreshComboInNodes()")
        open_template(page, "paper")
        store = "document.querySelector('#vue-app').__vue_app__.config.globalProperties.$pinia._s.get('missingModel')"
        models = f"({store}.missingModelCandidates ?? {store}.visibleMissingModelCandidatesFor?.(app.rootGraph.id))"
        page.wait_for_function(f"{models}?.some(model => model.name.startsWith('splatent'))")
    finally:
        file.with_suffix(".away").rename(file)
        page.evaluate("app.refreshComboInNodes()")


def show_viewer(page):
    """Move the viewer on screen and every other node off it, and return the viewer's canvas."""
    page.evaluate(f"app.graph.nodes.forEach(node => (node.pos = node == {VIEWER} ? [200, 150] : [-2000, 0]))")
    page.evaluate(f"{VIEWER}.setSize([400, 550]), app.canvas.setDirty(true, true)")
    canvas = page.locator(".dom-widget canvas").locator("visible=true").first
    canvas.wait_for()
    return canvas


def test_cameras_from_viewer_matches_the_live_viewer(server, page, scene, tmp_path):
    save_scene(scene, server.base / "input/framed.safetensors")
    graph = Graph()
    loaded = graph.add_node("SplatentLoadScene", file="framed.safetensors")()
    file = graph.add_node("SplatToFile3D", splat=graph.add_node("SplatentSceneToSplat", scene=loaded)(), format="ply")()
    viewer = graph.add_node("PreviewGaussianSplat", model_3d=file, width=216, height=384)
    links = {"camera_info": viewer(2), "model_3d_info": viewer(1), "width": viewer(3), "height": viewer(4)}
    cameras = graph.add_node("SplatentCamerasFromViewer", scene=loaded, frames=0, loop=False, **links)()
    graph.add_node(
        "SaveImage", images=graph.add_node("SplatentSplatCamera", scene=loaded, cameras=cameras)(1), filename_prefix="v"
    )
    page.evaluate("app.refreshComboInNodes()")
    open_graph(page, graph, "viewer")
    canvas = show_viewer(page)

    def assert_render_matches_viewer():
        assert run_prompt(page) == "execution_success"
        canvas.hover(position={"x": 5, "y": 60})  # The viewer draws only under the pointer.
        page.wait_for_timeout(4_000)
        page.mouse.move(0, 0)
        canvas.screenshot(path=tmp_path / "live.png")
        live = Image.open(tmp_path / "live.png").convert("RGB")
        rendered = Image.open(max(server.base.glob("output/v_*")))
        margin = (live.width - live.height * 216 / 384) / 2
        live = live.resize((54, 96), Image.Resampling.BOX, (margin, 0, live.width - margin, live.height))
        live, rendered = (
            torch.tensor(np.array(image.resize((54, 96), Image.Resampling.BOX))) / 255 for image in (live, rendered)
        )
        foreground = (live - 40 / 255).abs().amax(2) > 0.1  # The rest is the viewer's background.
        assert foreground.sum() > 100 and (live - rendered)[foreground].abs().median() < 0.08 < live[foreground].std()
        assert max(map(abs, estimate_pixel_shift(live, rendered))) <= 1

    assert_render_matches_viewer()
    state = page.evaluate("async () => (await app.graphToPrompt()).output")[viewer()[0]]["inputs"]["viewport_state"]
    assert abs(state["camera_info"]["position"]["x"]) < 1
    page.get_by_label("Fit to Viewer").click()
    assert_render_matches_viewer()


def test_the_viewer_starts_at_a_captured_camera_with_a_newer_server_and_a_cached_splat(server, page, frontend):
    """A newer server sends the viewer's result in other fields. A cached node's output follows the viewer's."""
    graph = create_fit_graph()
    splat = graph.add_node("SplatentSceneToSplat", scene=["2", 0])()
    file = graph.add_node("SplatToFile3D", splat=splat, format="ply")()
    graph.add_node("PreviewGaussianSplat", model_3d=file, viewport_state="", width=64, height=64)
    outputs = {}
    server.run_graph(graph, lambda kind, event: kind == "executed" and outputs.update({event["node"]: event["output"]}))
    expected = pytest.approx(outputs[splat[0]]["first_shot"][0]["position"], abs=1e-3)
    open_graph(page, graph, "cached")
    show_viewer(page)
    if frontend == "newest":
        page.evaluate(NEWER_SERVER_SCRIPT)
    assert run_prompt(page) == "execution_success"
    state = f"(await {get_widget_expression(VIEWER, 'viewport_state')}.serializeValue())"
    for _ in range(300):  # The camera is set when the file has loaded.
        if (actual := page.evaluate(f"async () => ({{...{state}.camera_info.position}})")) == expected:
            break
        page.wait_for_timeout(100)
    assert actual == expected
