import gzip
import json
import struct
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from splatent_core.errors import SplatentError
from splatent_core.formats.outputs.writers import write_splats
from splatent_core.formats.splats.files import SPLAT_FORMATS, read_splats
from splatent_core.gaussians import Gaussians, evaluate_sh


def create_gaussians(count=257, degree=3):
    generator = torch.Generator().manual_seed(0)
    means, scales, quaternions, opacities, colour_sh = (
        torch.rand(count, *shape, generator=generator) for shape in ((3,), (3,), (4,), (), ((degree + 1) ** 2, 3))
    )
    return Gaussians(4 * means - 2, (6 * scales - 7).exp(), 3 * quaternions - 1.5, opacities**4, 1.9 * colour_sh - 0.95)


def write_and_read(gaussians, path):
    write_splats(gaussians, path)
    return read_splats(path)


@pytest.mark.parametrize("suffix", SPLAT_FORMATS)
@pytest.mark.parametrize(("count", "degree"), [(1, 0), (255, 1), (256, 2), (257, 3)])
def test_round_trip_is_within_half_a_quantisation_step(suffix, count, degree, tmp_path):
    expected = create_gaussians(count, degree)
    actual = write_and_read(expected, tmp_path / f"a{suffix.upper()}")
    step_count = 0.51 if suffix == ".spz" else 0.001
    assert torch.allclose(actual.means, expected.means, 0, 1e-6)
    assert torch.allclose(actual.scales.log(), expected.scales.log(), 0, step_count / 16)
    assert torch.allclose(actual.opacities, expected.opacities, 0, step_count / 255)
    assert torch.allclose(actual.colour_sh[:, 0], expected.colour_sh[:, 0], 0, step_count / 255 / 0.15)
    assert torch.allclose(actual.colour_sh[:, 1:], expected.colour_sh[:, 1:], 0, step_count / 64)
    assert (actual.quaternions * F.normalize(expected.quaternions)).sum(1).abs().min() > 1 - 1e-5


@pytest.mark.parametrize("suffix", SPLAT_FORMATS)
def test_only_non_finite_gaussians_are_omitted(suffix, tmp_path):
    gaussians = create_gaussians(9)
    gaussians.means[0, 1], gaussians.opacities[1], gaussians.colour_sh[2, 9, 1] = torch.inf, torch.nan, torch.nan
    gaussians.quaternions[3], gaussians.scales[4, 2], gaussians.opacities[5], gaussians.opacities[6] = 0, 0, 0, 1
    assert torch.allclose(write_and_read(gaussians, tmp_path / f"a{suffix}").means, gaussians.means[4:], 0, 1e-6)
    for count in (0, 4):
        with pytest.raises(SplatentError, match="no Gaussian with finite values"):
            write_splats(gaussians[torch.arange(count)], tmp_path / f"empty{suffix}")
    assert not (tmp_path / f"empty{suffix}").exists()


def test_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(SplatentError, match=r"a\.obj must end in \.ply, \.spz .* or \.glb"):
        write_splats(create_gaussians(), tmp_path / "a.obj")


@pytest.mark.parametrize("suffix", [".spz", ".glb"])
def test_truncated_file_is_named(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    write_splats(create_gaussians(), path)
    content = path.read_bytes()
    for length in (0, 7, 30, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(SplatentError, match=f"a{suffix} cannot be read"):
            read_splats(path)


def test_spz_has_the_specified_layout(tmp_path):
    colour_sh = torch.tensor([[1.0, -1, 2], [0.5, 0.25, 0], [-0.5, 0, 0], [0, 0, 3]])[None]
    scales, wxyz = torch.tensor([[0.0, -1, -2]]).exp(), torch.tensor([[0.6, 0, -0.8, 0]])
    gaussians = Gaussians(torch.tensor([[1.0, -2, 100]]), scales, wxyz, torch.tensor([0.2]), colour_sh)
    write_splats(gaussians, tmp_path / "a.spz")
    expected = [b"NGSP", struct.pack("<II4B", 3, 1, 1, 16, 0, 0), bytes([0, 0, 1, 0, 0, 254, 0, 0, 100, 51])]
    expected += [bytes([166, 89, 204, 160, 144, 128]), struct.pack("<I", 1 << 30 | 512 | 434)]
    expected += [bytes([192, 160, 128, 64, 128, 128, 128, 128, 255])]
    assert gzip.decompress((tmp_path / "a.spz").read_bytes()) == b"".join(expected)


def test_spz_version_2_is_read_and_other_headers_are_refused(tmp_path):
    path, row = tmp_path / "a.spz", bytes([0, 1, 0] * 3 + [255] * 4 + [160] * 3 + [204, 127, 128])
    path.write_bytes(gzip.compress(b"NGSP" + struct.pack("<II4B", 2, 1, 0, 8, 0, 0) + row))
    assert read_splats(path).quaternions[0].tolist() == pytest.approx([0.8, 0.6, 0, 0], abs=0.005)
    path.write_bytes(gzip.compress(b"NGSP" + struct.pack("<II4B", 2, 1 << 31, 0, 8, 0, 0) + row))
    with pytest.raises(SplatentError, match="2,147,483,648 Gaussians"):
        read_splats(path)
    path.write_bytes(b"NGSP" + struct.pack("<I", 4))
    with pytest.raises(SplatentError, match="version 4"):
        read_splats(path)


def test_spz_outliers_keep_their_appearance_and_the_precision_of_the_rest(tmp_path):
    expected = create_gaussians()
    expected.means[:2], expected.scales[:2] = torch.tensor([[3e9, 0, -1e9], [0, 900, 0]]), torch.tensor([[1e8], [500]])
    actual = write_and_read(expected, tmp_path / "a.spz")
    assert torch.allclose(actual.means[2:], expected.means[2:], 0, 1e-4)
    assert torch.allclose(F.normalize(actual.means[:2]), F.normalize(expected.means[:2]), 0, 1e-3)
    angular_sizes = [gaussians.scales[:2, 0] / gaussians.means[:2].norm(dim=1) for gaussians in (actual, expected)]
    assert torch.allclose(*angular_sizes, 0.04)


def test_spz_reports_values_outside_its_range(tmp_path, caplog):
    gaussians = create_gaussians()
    write_splats(gaussians, tmp_path / "a.spz")
    assert not caplog.text
    write_splats(replace(gaussians, scales=gaussians.scales * 1e-5), tmp_path / "a.spz")
    assert "100% of the scales are outside" in caplog.text
    with pytest.raises(SplatentError, match="coordinates up to 8,388,607"):
        write_splats(replace(gaussians, means=gaussians.means * 1e7), tmp_path / "a.spz")


def split_glb(path):
    content = path.read_bytes()
    magic, version, file_length, text_length = struct.unpack_from("<4sIII", content)
    assert (magic, version, file_length, text_length % 4) == (b"glTF", 2, len(content), 0)
    return json.loads(content[20 : 20 + text_length]), content[28 + text_length :]


def test_glb_has_y_up_and_the_same_view_dependent_colours(tmp_path):
    gaussians, signs = create_gaussians(), torch.tensor([1.0, -1, -1])
    gaussians.quaternions[0] = torch.tensor([0.6, 0, 0.8, 0])
    write_splats(gaussians, tmp_path / "a.glb")
    document, buffer = split_glb(tmp_path / "a.glb")
    attributes = {}
    for name, index in document["meshes"][0]["primitives"][0]["attributes"].items():
        view = document["bufferViews"][document["accessors"][index]["bufferView"]]
        content = bytearray(buffer[view["byteOffset"] :][: view["byteLength"]])
        values = torch.frombuffer(content, dtype=torch.float32).view(len(gaussians), -1)
        attributes[name.removeprefix("KHR_gaussian_splatting:")] = values
    assert torch.equal(attributes["POSITION"], gaussians.means * signs)
    assert torch.equal(attributes["SCALE"], gaussians.scales)
    assert torch.equal(attributes["OPACITY"][:, 0], gaussians.opacities)
    assert attributes["ROTATION"][0].tolist() == pytest.approx([0.6, 0, 0.8, 0])
    colour_sh = torch.stack([values for name, values in sorted(attributes.items()) if name.startswith("SH_")], 1)
    centres = torch.tensor([[3.0, -4, 5]])
    actual = evaluate_sh(colour_sh, attributes["POSITION"], centres * signs)
    assert torch.allclose(actual, evaluate_sh(gaussians.colour_sh, gaussians.means, centres), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"meshes": []}, "0 KHR_gaussian_splatting primitives"),
        ({"nodes": [{"mesh": 0, "scale": [2] * 3}]}, "transform"),
    ],
)
def test_unsupported_glb_is_refused(changes, message, tmp_path):
    path = tmp_path / "a.glb"
    write_splats(create_gaussians(), path)
    text = json.dumps(split_glb(path)[0] | changes).encode()
    path.write_bytes(struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text), len(text), b"JSON") + text)
    with pytest.raises(SplatentError, match=message):
        read_splats(path)
