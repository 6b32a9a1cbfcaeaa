"""Times each node in a real ComfyUI. Nodes are added one at a time, so earlier outputs come from its cache."""

import re
import shutil
from pathlib import Path
from typing import Any

from speed_inputs import SMALL_CASE, TYPICAL_CASE, Case, ensure_refiner_file
from support.comfy_server import VAE_FILE, Graph, Server, start_server
from support.helpers import write_test_models
from timing import StageTimer


def benchmark_comfyui(directory: Path, case: Case, preset: str) -> None:
    base_directory = directory / "ComfyUI"  # Fixed, because the kernel cache is keyed by path.
    shutil.rmtree(base_directory, ignore_errors=True)
    write_test_models(base_directory / "models")
    (base_directory / "models/diffusion_models/refiner.safetensors").symlink_to(ensure_refiner_file(directory))
    with start_server(base_directory, directory) as server:
        timer = StageTimer("ComfyUI", case.name, server.process.pid)
        (seconds,) = re.findall(r"([\d.]+) seconds: .*ComfyUI-Splatent", (base_directory / "log.txt").read_text())
        timer.print_row("import the pack", float(seconds))
        _time_nodes(server, timer, case, preset)


def _time_nodes(server: Server, timer: StageTimer, case: Case, preset: str) -> None:
    graph = Graph()

    def time_node(name: str, node_type: str, output: int = 0, **inputs: Any) -> Any:
        links = graph.add_node(node_type, **inputs)
        graph.add_node("PreviewAny", source=links(output))
        timer.time_call(name, lambda: server.run_graph(graph))
        return links

    views = time_node("load", "SplatentLoadViews", folder=case.name, max_side=case.max_side)()
    for seed, run in enumerate(("cold", "warm") if case in (SMALL_CASE, TYPICAL_CASE) else ("cold",)):
        scene = time_node(f"fit, {run}", "SplatentFitGaussians", views=views, preset=preset, seed=seed)()
    paths = {
        n: graph.add_node("SplatentCameraPath", scene=scene, motion="through", frames=n)() for n in case.frame_counts
    }
    for frame_count, path in paths.items():
        time_node(f"Reference Refine {frame_count}, no VAE", "SplatentReferenceRefine", 1, scene=scene, cameras=path)
    time_node(f"Splat Latent Camera {frame_count}, no latents", "SplatentSplatCamera", 1, scene=scene, cameras=path)
    graph.add_node("SplatentSaveScene", scene=scene, filename_prefix="scene")
    timer.time_call("save", lambda: server.run_graph(graph))
    if case != SMALL_CASE:
        return
    vae, single_camera = time_node("load the VAE", "VAELoader", vae_name=VAE_FILE)(), paths[1]
    encoded = time_node(f"encode {case.view_count}", "SplatentEncodeLatents", views=views, vae=vae)()
    scene = time_node("fit with latents", "SplatentFitGaussians", views=encoded, preset=preset, seed=0)()
    time_node(f"Splat Latent Camera {frame_count}", "SplatentSplatCamera", scene=scene, cameras=path)
    splatted_latent = time_node("Splat Latent Camera 1", "SplatentSplatCamera", scene=scene, cameras=single_camera)()
    refined_latent = time_node(
        "Reference Refine 1", "SplatentReferenceRefine", scene=scene, cameras=single_camera, vae=vae
    )()
    time_node("decode 1", "SplatentDecode", latent=refined_latent, vae=vae)
    clip = graph.add_node("CLIPLoader", clip_name="model.fp16.safetensors", type="stable_diffusion")()
    text = time_node("encode the prompt", "CLIPTextEncode", clip=clip, text="remove degradation")()
    model = time_node("load the refiner", "SplatentLoadRefiner", refiner="refiner.safetensors")()
    inputs = {"latent": splatted_latent, "scene": scene, "cameras": single_camera, "references": 3, "input_gain": 1}
    time_node("Grid Refine 1", "SplatentGridRefine", model=model, conditioning=text, **inputs)
