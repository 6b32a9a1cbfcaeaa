"""What the server gives the page: node messages, lists of files and the upload route."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest
from support.graphs import SceneGraph, evaluate_links


def collect_node_texts(server, graph):
    texts = {}
    server.run_graph(
        graph, lambda event_type, details: event_type == "text" and texts.update({details["node"]: details["text"]})
    )
    return texts


def test_missing_vae_error_is_raised_by_reference_refine_on_every_run(server):
    graph = SceneGraph()
    refine = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=graph.cameras)
    evaluate_links(server, graph, refine(1))
    graph.add_node("ProbeSave", value=refine(0))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="execution_error SplatentReferenceRefine Connect a VAE"):
            server.run_graph(graph)


def test_nodes_report_saved_files_and_frames_with_holes(server):
    graph = SceneGraph()
    saved = graph.add_node("SplatentSaveScene", scene=graph.scene, filename_prefix="told/it")()
    wide = graph.add_node("SplatentCameraPath", scene=graph.scene, motion="dolly", frames=2, fov=140)()
    frames = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=wide)(1)
    graph.add_node("ProbeSave", value=frames)
    texts = collect_node_texts(server, graph)
    assert texts[saved[0]] == "Saved as told/it_00001_.safetensors" and "2 of 2 frames are mostly" in texts[frames[0]]


def test_cameras_to_viewer_gives_one_value_that_holds_every_camera(server):
    graph = SceneGraph()
    converted = graph.add_node("SplatentCamerasToViewer", scene=graph.scene, cameras=graph.cameras)
    *cameras, camera_list = evaluate_links(server, graph, converted(0), converted(3))
    assert len(cameras) == 4 and camera_list == cameras


def test_captures_beside_loose_images_are_listed(server):
    for name in ("a", "b", "c", "trip/a", "trip/b", "trip/c"):
        (path := server.base / f"input/mixed/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    listed = server.call_api("/object_info/SplatentLoadViews")["SplatentLoadViews"]["input"]["required"]["folder"][1]
    assert {"mixed", "mixed/trip"} <= set(listed["options"])


@pytest.mark.parametrize("word", ["orbit", "photos", "novel view", "export"])
def test_search_aliases_find_a_node(server, word):
    node_infos = [info for name, info in server.call_api("/object_info").items() if name.startswith("Splatent")]
    assert any(word in info["search_aliases"] for info in node_infos) and all(
        "/" in info["category"] for info in node_infos
    )


def post_upload(server, body, content_type):
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", "/splatent/upload", body, {"Content-Type": content_type} if content_type else {})
        response = connection.getresponse()
        return response.status, json.load(response)


def upload_files(server, *names):
    headers = (f'--b\r\nContent-Disposition: form-data; name="file"; filename="{quote(name, "")}"' for name in names)
    body = "".join(f"{header}\r\n\r\ndata\r\n" for header in headers) + "--b--\r\n"
    return post_upload(server, body.encode(), "multipart/form-data; boundary=b")[1]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        *(([name], "is not a path inside the upload") for name in ("../out.png", "/out.png", "a\\..\\..\\out.png")),
        *(([name], f"{name} is not a photo") for name in ("code.py", "notes.txt", "settings.json", "a/points.ply")),
        (["a.txt", "b.xml"], "None of these files is a photo"),
        (["transforms.json", "12:30.png"], "The name of 12:30.png contains ':', which Windows does not allow"),
    ],
)
def test_upload_writes_only_captures_under_the_input_directory(server, names, cause):
    before = set(server.base.glob("input/*"))
    assert cause in upload_files(server, *names)["error"]
    assert set(server.base.glob("input/*")) == before and not (server.base / "out.png").exists()


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["C:/what?.png"], "C_/what_.png"), (["1:2.mp4"], "1_2.mp4"), (["a:b/camera_path.json"], "a_b/camera_path.json")],
)
def test_upload_replaces_characters_that_windows_reserves(server, names, expected):
    assert upload_files(server, *names)["name"] == expected.partition("/")[0]
    assert (server.base / "input" / expected).read_text() == "data"


def test_a_source_that_starts_like_a_drive_is_refused_with_the_reason(server):
    with pytest.raises(RuntimeError, match="its second character is a colon"):
        evaluate_links(server, graph := SceneGraph().set_widgets(folder="1:2.mp4"), graph.load(2))


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (None, b"data"),
        ("multipart/form-data", b"data"),
        ("multipart/form-data; boundary=b", b"--b\r\nno header\r\n\r\ndata\r\n--b--\r\n"),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; filename="a.png"\r\n\r\ncut'),
    ],
)
def test_a_malformed_upload_is_a_bad_request(server, content_type, body):
    before = set(server.base.glob("input/*"))
    (server.base / "input/.splatent-killed/part").mkdir(parents=True)  # Left by a killed upload. Must be removed.
    status, response = post_upload(server, body, content_type)
    assert status == 400 and "error" in response
    assert set(server.base.glob("input/*")) == before
