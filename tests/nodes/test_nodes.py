"""The nodes, in a real ComfyUI with the real SD VAE."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from support.comfy_server import ROOT, VAE_FILE, Graph
from support.graphs import SceneGraph, evaluate_links
from support.helpers import compute_paper_step, create_random_unet

from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.measure.metrics import compute_psnr
from splatent_core.refine.grid import choose_references
from splatent_core.refine.weights import write_refiner
from splatent_core.training.model import export_refiner

PROMPT = torch.randn(1, 77, 1024, generator=torch.Generator().manual_seed(0))


def test_public_names_are_stable_and_documented(server):
    actual = {name: info for name, info in server.call_api("/object_info").items() if name.startswith("Splatent")}
    released = json.loads((ROOT / "tests/data/sockets.json").read_text())
    assert actual.keys() == released.keys()
    for name, info in actual.items():
        inputs = info["input"].get("required", {}) | info["input"].get("optional", {})
        order = info["input_order"].get("required", []) + info["input_order"].get("optional", [])
        assert [" ".join(order), " ".join(info["output"])] == released[name]
        assert info["description"] and all(info["output_tooltips"])
        assert all(options["tooltip"] for _, options in inputs.values())
        help_page = (ROOT / "web/docs" / name / "en.md").read_text()
        assert all(f"`{socket}`" in help_page for socket in inputs)


def test_latents_match_native_vae_encode_and_decode(server):
    graph = SceneGraph()
    refine = graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=graph.cameras, vae=graph.vae)
    native = graph.add_node("VAEEncode", pixels=refine(1), vae=graph.vae)()
    decoders = [graph.add_node("VAEDecode", samples=refine(), vae=graph.vae)()]
    decoders += [graph.add_node("SplatentDecode", latent=refine(), vae=graph.vae)()]
    actual = evaluate_links(
        server, graph, graph.load(2), refine(), native, *decoders, refine(2), refine(3), graph.splat()
    )
    photos, latent, encoded, decoded, splatent_decoded, holes, depth, splatted = actual
    assert latent["samples"].shape == splatted["samples"].shape == (4, 4, 7, 12)
    assert torch.allclose(latent["samples"], encoded["samples"], atol=0.05)
    assert compute_psnr(decoded, photos) > 15 and compute_psnr(splatent_decoded, decoded) > 40
    assert holes.shape == (4, 56, 96) and depth.shape == photos.shape == (4, 56, 96, 3)


def compute_actual_and_expected_latents(server, graph, link, unet, references, scene):
    """The first latent at `link`, and the same latent computed with the paper's formula."""
    refined, splatted, encoded = (
        v["samples"] for v in evaluate_links(server, graph, link, graph.splat(), graph.encode(1))
    )
    reference_indices = choose_references(scene, scene.views.cameras[0], references)
    return refined[0], compute_paper_step(unet, PROMPT, splatted[0], [encoded[index] for index in reference_indices])


@pytest.fixture(scope="module")
def four_views(scene):
    from dataclasses import replace

    return replace(scene, views=scene.views.select_views(range(4)))


@pytest.fixture(params=[False, True], ids=["legacy VRAM", "DynamicVRAM"])
def vram(server, request):
    """DynamicVRAM is ComfyUI's default on NVIDIA cards. Running the probe also evicts a cached refiner."""
    server.run_node("ProbeDynamicVram", enabled=request.param)
    yield
    server.run_node("ProbeDynamicVram", enabled=False)


@pytest.mark.usefixtures("vram")
@pytest.mark.parametrize("references", [0, 1, 3, 5])
def test_grid_refine_matches_the_papers_formula(server, four_views, references):
    graph = SceneGraph()
    actual, expected = compute_actual_and_expected_latents(
        server, graph, graph.add_grid_refine(references), create_random_unet(), references, four_views
    )
    assert torch.allclose(actual, expected, atol=2e-3)


@pytest.mark.usefixtures("vram")
def test_refiner_uses_epsilon_prediction_even_if_its_biases_suggest_v_prediction(server, four_views):
    unet = create_random_unet()
    for name, parameter in unet.named_parameters():
        parameter += 0.5 * torch.randn(parameter.shape) * name.endswith("norm1.bias")
    write_refiner(unet.state_dict(), PROMPT, server.base / "models/diffusion_models/biased.safetensors")
    graph = SceneGraph()
    link = graph.add_grid_refine(refiner="biased.safetensors")
    assert torch.allclose(*compute_actual_and_expected_latents(server, graph, link, unet, 3, four_views), atol=2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.02), ("fp8_e4m3fn", 0.1)])
@pytest.mark.usefixtures("vram")
def test_low_precision_dtypes_stay_within_tolerance(server, four_views, dtype, tolerance):
    graph = SceneGraph()
    actual, expected = compute_actual_and_expected_latents(
        server, graph, graph.add_grid_refine(0, weight_dtype=dtype), create_random_unet(), 0, four_views
    )
    assert 0 < (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.usefixtures("vram")
def test_a_trained_lora_works_in_the_native_loader(server, four_views, tmp_path):
    from splatent_core.training.model import LORA_TARGETS

    unet = create_random_unet()
    unet.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=LORA_TARGETS, init_lora_weights=False))
    export_refiner(unet, PROMPT, tmp_path)
    shutil.copy(tmp_path / "lora.safetensors", server.base / "models/loras")
    graph = SceneGraph()
    plain = graph.add_node("SplatentLoadRefiner", refiner="splatent_checkpoint.pkl", weight_dtype="fp32")()
    model = graph.add_node("LoraLoaderModelOnly", model=plain, lora_name="lora.safetensors", strength_model=1.0)()
    assert torch.allclose(
        *compute_actual_and_expected_latents(server, graph, graph.add_grid_refine(model=model), unet, 3, four_views),
        atol=2e-3,
    )


@pytest.mark.usefixtures("vram")
@pytest.mark.parametrize("change", ["missing", "extra", "wrongly shaped"])
def test_refiner_with_an_invalid_linear_layer_is_rejected(server, change):
    tensors, name = create_random_unet().state_dict(), "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    weight = tensors.pop(f"{name}.weight")
    tensors |= {
        "missing": {},
        "extra": {f"{name}.weight": weight, f"{name}.bias": weight[0].clone()},
        "wrongly shaped": {f"{name}.weight": weight[1:]},
    }[change]
    write_refiner(tensors, PROMPT, server.base / "models/diffusion_models/faulty.safetensors")
    graph = SceneGraph()
    with pytest.raises(RuntimeError, match=f"not a whole refiner: 1 {change}, such as {name}"):
        evaluate_links(server, graph, graph.add_grid_refine(refiner="faulty.safetensors"))


@pytest.mark.download
def test_evaluate_returns_a_report_and_a_contact_sheet(server):
    from huggingface_hub import hf_hub_download

    cached = ROOT.joinpath(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")).parents[2]
    (server.base / "models/splatent").mkdir()
    (server.base / "models/splatent" / cached.name).symlink_to(cached)
    graph = SceneGraph()
    settings = {"holdout": "farthest", "count": 3, "refine": "reference", "preset": "fast", "seed": 0}
    evaluate = graph.add_node("SplatentEvaluate", views=graph.load(), vae=graph.vae, **settings)
    sheet, report = evaluate_links(server, graph, evaluate(), evaluate(1))
    assert sheet.shape == (1, 76, 3 * 96, 3) and "VAE alone" in report
    assert float(report.splitlines()[2].split()[1]) > 15, report


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (lambda graph: graph.add_grid_refine(model=graph.add_node("ProbeSdxl")()), "The MODEL is SDXL"),
        (
            lambda graph: graph.add_grid_refine(conditioning=graph.add_node("ProbePrompt", width=768)()),
            "CONDITIONING is from another model",
        ),
        (
            lambda graph: graph.add_grid_refine(
                latent=graph.add_node("EmptySD3LatentImage", width=96, height=64, batch_size=4)()
            ),
            "16 channels",
        ),
        (
            lambda graph: graph.add_grid_refine(
                latent=graph.add_node("EmptyLatentImage", width=96, height=56, batch_size=3)()
            ),
            "3 frames",
        ),
        (lambda graph: graph.with_vae(graph.add_node("ProbeVae", family="SDXL")()).add_grid_refine(), "such as SDXL's"),
        (lambda graph: graph.add_grid_refine(references=2), "0, 1, 3 or 5"),
        (lambda graph: graph.add_grid_refine(refiner="../vae/" + VAE_FILE), "not in"),
        (
            lambda graph: graph.add_node(
                "SplatentDecode", latent=graph.splat(), vae=graph.add_node("ProbeOtherVae", vae=graph.vae)()
            )(),
            "This VAE does not match the LATENT",
        ),
        (
            lambda graph: graph.add_node("SplatentReferenceRefine", scene=graph.scene, cameras=graph.cameras)(),
            "Connect a VAE",
        ),
    ],
)
def test_mismatched_input_error_names_its_cause(server, link, message):
    graph = SceneGraph()
    with pytest.raises(RuntimeError, match=message):
        evaluate_links(server, graph, link(graph))


def test_invalid_directory_error_names_its_cause(server, views, colmap_project):
    input_directory = server.base / "input"
    for name in ("lost", "cut"):
        shutil.copytree(colmap_project, input_directory / name)
    shutil.rmtree(input_directory / "lost/images")
    (input_directory / "cut/sparse/0/images.txt").write_text("1 0.5 0.5")
    write_colmap(views.select_views([0]), input_directory / "single")
    (input_directory / "link").symlink_to(colmap_project)
    causes = {
        "nowhere": "'nowhere' does not exist",
        "lost": "00000.png is missing",
        "cut": "images.txt cannot be read",
        "single": "at least two views",
        "link": "leads outside",
        str(colmap_project): "outside what a workflow may read",
        f"../../{colmap_project.parent.name}/project": "outside what a workflow may read",
    }
    for directory, cause in causes.items():
        for is_linked in (False, True):
            graph = Graph()
            name = graph.add_node("ProbeText", text=directory)() if is_linked else directory
            load = graph.add_node("SplatentLoadViews", folder=name, max_side=96)
            with pytest.raises(RuntimeError, match=cause):
                evaluate_links(
                    server, graph, graph.add_node("SplatentFitGaussians", views=load(), preset="fast", seed=0)()
                )


def test_a_fit_can_be_cancelled(server):
    graph = SceneGraph().set_widgets(preset="paper")
    graph.add_node("ProbeSave", value=graph.splat())

    def cancel_fit(event_type, details):
        if event_type == "progress" and details["node"] == graph.scene[0] and details["value"] > 10:
            server.call_api("/interrupt", {})

    with pytest.raises(RuntimeError, match="execution_interrupted SplatentFitGaussians"):
        server.run_graph(graph, cancel_fit)
