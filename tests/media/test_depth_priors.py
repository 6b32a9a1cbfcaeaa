import numpy as np
import pytest
import torch
from PIL import Image

from splatent_core.demo import create_demo_cameras
from splatent_core.errors import SplatentError
from splatent_core.media.depth_priors import convert_depth_batch, read_depth_directory

CAMERAS = create_demo_cameras(4, 64)
DEPTH = np.arange(20 * 32).reshape(20, 32) * 100


def test_files_are_matched_by_stem_and_keep_their_precision(tmp_path):
    stems = [name.removesuffix(".png") for name in CAMERAS.names]
    Image.fromarray(DEPTH.astype(np.uint16)).save(tmp_path / f"{stems[0]}.png")
    Image.fromarray(DEPTH.astype(np.float32)).save(tmp_path / f"{stems[1]}_depth.tiff")
    np.save(tmp_path / f"{stems[3]}.npy", DEPTH[None])
    maps = read_depth_directory(tmp_path, CAMERAS)
    assert {name: values.tolist() for name, values in maps.items()} == {
        CAMERAS.names[i]: DEPTH.tolist() for i in (0, 1, 3)
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, "no depth map named"),
        (DEPTH.T, "aspect ratio"),
        (np.array([print]), "cannot be loaded"),
        (DEPTH[0], "shape"),
    ],
)
def test_bad_files_are_named(tmp_path, values, message):
    if values is not None:
        np.save(tmp_path / f"{CAMERAS.names[0]}.npy", values)
    with pytest.raises(SplatentError, match=message):
        read_depth_directory(tmp_path, CAMERAS)


def test_a_batch_needs_one_map_per_view_and_sky_is_infinite():
    depth = torch.ones(4, 20, 32)
    sky = (torch.arange(20) < 5).float()[:, None].expand_as(depth)
    maps = convert_depth_batch({"depth": depth, "sky": sky}, CAMERAS)
    assert torch.equal(torch.stack(list(maps.values())).isinf(), sky.bool())
    with pytest.raises(SplatentError, match="3 maps, but there are 4 views"):
        convert_depth_batch(depth[:3, ..., None], CAMERAS)
