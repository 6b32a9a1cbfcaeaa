"""Reading the splat PLY variants that other tools write."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gsplat import export_splats
from PIL import Image

from splatent_core.cli import main
from splatent_core.errors import SplatentError
from splatent_core.formats.captures import ply_file
from splatent_core.formats.splats.ply import read_ply_camera, read_ply_splats, read_ply_up_vector
from splatent_core.gaussians import SH_C0

PLY_TYPES = {"uint8": "uchar", "uint16": "ushort", "uint32": "uint", "float32": "float", "float64": "double"}
GEOMETRY = {"x": 1.0, "y": 2.0, "z": 3.0, "rot_0": 1.0, "rot_1": 0.0, "rot_2": 0.0, "rot_3": 0.0}
SCALES = {"scale_0": 0.0, "scale_1": 1.0, "scale_2": 2.0}
GREY = {"f_dc_0": 0.0, "f_dc_1": 0.0, "f_dc_2": 0.0}


def write_ply(path, elements, comment="", encoding="binary_little_endian"):
    """`elements` maps names to properties, and those to a value or a column."""
    header, body = ["ply", f"format {encoding} 1.0", f"comment {comment}"], b""
    for name, properties in elements.items():
        rows = np.rec.fromarrays(np.broadcast_arrays(*map(np.atleast_1d, properties.values())), names=list(properties))
        header += [f"element {name} {len(rows)}"]
        header += [f"property {PLY_TYPES[rows.dtype[key].name]} {key}" for key in properties]
        if encoding == "ascii":
            body += "".join(" ".join(map(str, row)) + "\r\n" for row in rows.tolist()).encode()
        else:
            body += rows.astype(rows.dtype.newbyteorder(">" if "big" in encoding else "<")).tobytes()
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + body)
    return path


def read_vertex(directory, properties):
    return read_ply_splats(write_ply(directory / "a.ply", {"vertex": GEOMETRY | properties}))


def create_numbered_properties(prefix, count):
    return {f"{prefix}_{index}": float(index) for index in range(count)}


@pytest.mark.parametrize(("file_format", "tolerance"), [("ply", 1e-5), ("ply_compressed", 0.02)])
def test_gsplats_exports_are_read_with_their_harmonics(tmp_path, monkeypatch, file_format, tolerance):
    monkeypatch.setattr(ply_file, "BATCH_ROW_COUNT", 200)
    generator = torch.Generator().manual_seed(0)
    means, scales, quaternions, logits, sh = (
        torch.rand(600, *shape, generator=generator) * 2 - 1 for shape in ((3,), (3,), (4,), (), (16, 3))
    )
    path = tmp_path / "a.ply"
    export_splats(means, scales, quaternions, logits, sh[:, :1], sh[:, 1:], file_format, str(path))
    actual = read_ply_splats(path)
    actual = actual[torch.cdist(means, actual.means).argmin(1)]
    pairs = (actual.means, means), (actual.scales.log(), scales), (actual.opacities.logit(), logits)
    assert all(torch.allclose(*pair, atol=tolerance) for pair in (*pairs, (actual.colour_sh, sh)))
    assert F.cosine_similarity(actual.quaternions, quaternions).abs().min() > 0.9999


@pytest.mark.parametrize(("count", "expected"), [(1, [1, 1, 1]), (2, [1, np.e, 0]), (3, [1, np.e, np.e**2])])
def test_isotropic_and_2d_gaussians_get_three_scales(tmp_path, count, expected):
    assert read_vertex(tmp_path, create_numbered_properties("scale", count)).scales[0].tolist() == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"red": np.uint8(255), "green": np.uint8(51), "blue": np.uint8(0), "alpha": np.uint8(51)}, [1, 0.2, 0, 0.2]),
        ({"red": np.uint16(65535), "green": np.uint16(13107), "blue": np.uint16(0)}, [1, 0.2, 0, 1]),
        ({"r": 1.0, "g": 0.2, "b": 0.0, "opacity": 0.0}, [1, 0.2, 0, 0.5]),
        ({"red": 255.0, "green": 51.0, "blue": 0.0, "opacity": np.uint8(255)}, [1, 0.2, 0, 1]),
        ({"f_dc_0": 0.25 / SH_C0}, [0.75, 0.75, 0.75, 1]),
        (GREY | {"f_dc_3": 9.0, "red": 1.0, "green": 1.0, "blue": 1.0}, [0.5, 0.5, 0.5, 1]),
        ({}, [128 / 255] * 3 + [1]),
    ],
)
def test_colour_and_opacity_are_read_from_any_kind_of_property(tmp_path, properties, expected):
    gaussians = read_vertex(tmp_path, SCALES | properties)
    actual = [*(0.5 + SH_C0 * gaussians.colour_sh[0, 0]).tolist(), float(gaussians.opacities)]
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("channel_count", "rest_count", "band_count", "last_band"),
    [
        (3, 9, 4, [2, 5, 8]),
        (3, 72, 16, [14, 38, 62]),
        (3, 15, 4, [2, 7, 12]),
        (1, 8, 9, [7] * 3),
        (4, 12, 4, [2, 5, 8]),
    ],
)
def test_harmonics_keep_their_complete_degrees_up_to_3(tmp_path, channel_count, rest_count, band_count, last_band):
    properties = create_numbered_properties("f_dc", channel_count) | create_numbered_properties("f_rest", rest_count)
    (harmonics,) = read_vertex(tmp_path, SCALES | dict(sorted(properties.items()))).colour_sh
    assert len(harmonics) == band_count and harmonics[-1].tolist() == last_band


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("Vertical Axis: z", (0, 0, 1)),
        ("Vertical axis: y", (0, -1, 0)),
        ("Vertical axis: 0 -3.0 4", (0, -0.6, 0.8)),
        ("Generated by a scanner", (0, -1, 0)),
    ],
)
def test_the_up_vector_comes_from_the_header(tmp_path, comment, expected):
    path = write_ply(tmp_path / "a.ply", {"vertex": GEOMETRY | SCALES}, comment)
    assert read_ply_up_vector(path) == pytest.approx(expected) and read_ply_camera(path) is None


def write_splat_with_camera(path, encoding):
    extrinsic = np.array([[0, 0, 1, 1], [0, 1, 0, 2], [-1, 0, 0, 3], [0, 0, 0, 1.0]])
    elements = {
        "extrinsic": {"extrinsic": extrinsic.ravel()},
        "vertex": GEOMETRY | SCALES | GREY,
        "intrinsic": {"intrinsic": np.float32([480, 0, 240, 0, 490, 180, 0, 0, 1])},
        "image_size": {"image_size": np.uint32([480, 360])},
    }
    write_ply(path, elements, encoding=encoding)
    return extrinsic


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_a_stored_camera_is_read_in_any_encoding_and_element_order(tmp_path, encoding):
    extrinsic = write_splat_with_camera(tmp_path / "a.ply", encoding)
    camera = read_ply_camera(tmp_path / "a.ply")
    assert camera.size == (480, 360) and camera.K[0, :2].tolist() == [[480, 0, 240], [0, 490, 180]]
    assert np.allclose(camera.world_to_camera[0], extrinsic)
    assert read_ply_splats(tmp_path / "a.ply").means.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_mutated_files_are_read_or_rejected(tmp_path, encoding):
    write_splat_with_camera(path := tmp_path / "a.ply", encoding)
    original, generator, rejection_count = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.choice(b"09 \n\0x-")
        path.write_bytes(data)
        try:
            read_ply_splats(path), read_ply_camera(path), read_ply_up_vector(path)
        except SplatentError:
            rejection_count += 1
    assert 100 < rejection_count < 300


def render_first_frame(path):
    flags = ["--motion", "dolly", "--frames", "2", "--vae", "none", "--out", str(path.parent / "frames")]
    assert main(["render", str(path), *flags]) == 0
    return np.array(Image.open(path.parent / "frames/00000.png"))


def test_a_z_up_splat_renders_upright(tmp_path):
    x, y, z = np.random.default_rng(0).uniform(-1, 1, (3, 2000))
    properties = GEOMETRY | GREY | {"x": x, "y": y, "z": z, "scale_0": -3.0, "f_dc_0": 2 * np.sign(z)}
    red = render_first_frame(write_ply(tmp_path / "a.ply", {"vertex": properties}, "Vertical Axis: z"))[..., 0]
    assert red[300:340, 300:460].mean() > 220 and red[470:500, 300:460].mean() < 40


def test_a_path_starts_at_the_stored_camera(tmp_path):
    x, y = np.mgrid[-1:1:40j, -1:1:40j].reshape(2, -1)
    elements = {
        "vertex": GEOMETRY | GREY | {"x": x, "y": y, "z": 3.0, "scale_0": -3.0, "f_dc_0": 2 * np.sign(x - 0.5)},
        "intrinsic": {"intrinsic": np.float32([96, 96, 64, 48])},
    }
    red = render_first_frame(write_ply(tmp_path / "a.ply", elements))[..., 0]
    assert red.shape == (48, 64) and red[:, :44].max() < 40 and red[:, 52:60].min() > 220


def test_errors_identify_a_point_cloud_and_a_truncated_file(tmp_path):
    with pytest.raises(SplatentError, match="is a point cloud or a mesh"):
        read_vertex(tmp_path, {})
    path = write_ply(tmp_path / "a.ply", {"vertex": GEOMETRY | SCALES | {"x": np.zeros(10)}})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SplatentError, match="9 of its 10 `vertex` rows"):
        read_ply_splats(path)


def test_the_file_is_never_held_in_memory(tmp_path, monkeypatch):
    """tracemalloc sees bytes and NumPy arrays, but not the tensors of the result."""
    monkeypatch.setattr(ply_file, "BATCH_ROW_COUNT", 500)
    properties = GEOMETRY | SCALES | GREY | create_numbered_properties("f_rest", 45) | {"x": np.arange(20_000.0)}
    path = write_ply(tmp_path / "a.ply", {"vertex": properties})
    tracemalloc.start()
    gaussians = read_ply_splats(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 5 and gaussians.means[-1, 0] == 19_999
