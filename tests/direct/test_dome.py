"""Camera Dome. The z axis points up."""

import re

import pytest
import torch
from support.graphs import SceneGraph
from support.subjects import create_statue_scene, measure_extents

from splatent_core.direct.dome import create_camera_dome
from splatent_core.direct.framing import Framing
from splatent_core.errors import SplatentError
from splatent_core.refine.warp import ReferenceRefiner


def parse_captions(captions):
    pattern = r"azimuth (\d+) degrees, elevation (-?\d+) degrees, distance (\d+\.\d)"
    return torch.tensor([[*map(float, re.fullmatch(pattern, caption).groups())] for caption in captions]).double().T


def test_captions_match_the_cameras():
    scene = create_statue_scene(azimuths=range(40, 400, 30), elevations=(10, 25, 40))
    cameras, captions = create_camera_dome(scene, 8, 3)
    azimuths, elevations, distances = parse_captions(captions)
    assert azimuths.tolist() == [*range(0, 360, 45)] * 3 and elevations.unique().tolist() == [10, 25, 40]
    x, y, z = cameras.centres.T
    assert torch.allclose(torch.atan2(y, x).rad2deg().round() % 360, (azimuths + 40) % 360), "0 is the first photo"
    assert torch.allclose(torch.atan2(z, x.hypot(y)).rad2deg(), elevations, atol=0.2)
    assert torch.allclose(cameras.centres.norm(dim=1) / torch.pdist(scene.subject).max(), distances, atol=0.06)
    assert cameras.rotations[0, 0] @ (cameras.centres[1] - cameras.centres[0]) > 0, "azimuths increase to the right"


@pytest.mark.parametrize("size", [(192, 64), (64, 192)])
def test_subject_fills_the_frame_with_one_lens(size):
    scene = create_statue_scene(elevations=(10, 40))
    cameras, _ = create_camera_dome(scene, 6, 2, Framing(*size))
    assert cameras.size == size and cameras.K.std(0).max() < 1e-9
    assert measure_extents(cameras, scene.subject).max() == pytest.approx(0.85, abs=0.02)


def test_rings_stay_within_the_captured_angles():
    scene = create_statue_scene(azimuths=range(-60, 61, 20), elevations=(0, 20))
    cameras, captions = create_camera_dome(scene, 5, 2)
    azimuths, elevations, _ = parse_captions(captions)
    assert len(set(captions)) == 10 and 0 <= elevations.min() < elevations.max() <= 20 and azimuths[2] == 0
    assert 20 < torch.atan2(cameras.centres[:, 1], cameras.centres[:, 0]).rad2deg().abs().max() < 60


def test_one_ring_of_photos_gives_fewer_rings(caplog):
    _, captions = create_camera_dome(create_statue_scene(elevations=(20,)), 4, 6)
    assert parse_captions(captions)[1].unique().tolist() == [15, 20, 25] and "12 of 24 cameras" in caplog.text
    assert create_camera_dome(create_statue_scene(elevations=(20,)), 1, 1)[1][0].startswith(
        "azimuth 0 degrees, elevation 20"
    )


def test_dome_of_a_fitted_scene_has_few_holes(scene, splatter):
    cameras, _ = create_camera_dome(scene, 3, 2)
    assert max(frame.holes.mean() for frame in ReferenceRefiner(splatter).frames(cameras)) < 0.1


@pytest.mark.parametrize("counts", [(0, 1), (1, 0), (361, 1), (1, 28)])
def test_invalid_counts_are_rejected(counts):
    with pytest.raises(SplatentError, match="`azimuth_count` must be 1 to 360"):
        create_camera_dome(create_statue_scene(), *counts)


def test_comfyui_saves_each_image_with_its_caption(server):
    graph = SceneGraph()
    dome = graph.add_node("SplatentCameraDome", scene=graph.scene, azimuth_count=3, elevation_count=2, width=64)
    frames = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=dome())(1)
    images = graph.add_node("RebatchImages", images=frames, batch_size=1)()
    names = {"folder_name": "dome", "filename_prefix": "view", "mode": "overwrite"}
    graph.add_node("SaveImageTextDataSetToFolder", images=images, texts=dome(1), **names)
    server.run_graph(graph)
    image_paths = sorted((server.base / "output/dome").glob("*.png"))
    azimuths, elevations, _ = parse_captions(path.with_suffix(".txt").read_text() for path in image_paths)
    assert len({path.read_bytes() for path in image_paths}) == 6
    assert (azimuths.view(2, 3).diff() % 360 < 90).all()
    assert elevations[0] == elevations[2] < elevations[3] == elevations[5]
