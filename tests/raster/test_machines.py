"""Backend fallbacks in a real ComfyUI server whose hardware is mocked."""

from contextlib import contextmanager

import pytest
import torch
from support.comfy_server import ROOT
from support.graphs import SMALL_WIDGET_VALUES, load_api_workflow
from support.helpers import needs_warp


@contextmanager
def simulate_machine(server, **machine):
    server.run_node("ProbeMachine", **machine)
    try:
        yield
    finally:
        server.run_node("ProbeMachine", device="", driver=0)


def run_quick_start(server, seed):
    """Run the quick start workflow, and return the text messages of its Fit node."""
    graph = load_api_workflow(ROOT / "workflows/splatent_quick_start.json").set_widgets(
        **SMALL_WIDGET_VALUES, seed=seed
    )
    messages = []
    (fit_node_id,) = (node for node in graph if graph[node]["class_type"] == "SplatentFitGaussians")
    files = server.run_graph(graph, lambda kind, details: kind == "text" and messages.append(details))
    assert any(file.suffix == ".mp4" and file.stat().st_size for file in files)
    return [details["text"] for details in messages if details["node"] == fit_node_id]


@pytest.mark.parametrize(("device", "reason", "seed"), [("mps", "an NVIDIA card", 11), ("cuda", "driver 580", 12)])
def test_quick_start_falls_back_to_cpu_on_unsupported_gpu(server, device, reason, seed):
    with simulate_machine(server, device=device, driver=12):
        *earlier, last = run_quick_start(server, seed)
    assert last.startswith("Fitted on") and "CPU core" in last and "(numba)" in last and "\n" not in last
    assert reason in last and not any("kernels, once" in text for text in earlier)


@needs_warp
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA fails")
def test_quick_start_falls_back_to_cpu_after_failed_self_test(server):
    with simulate_machine(server, device="cuda", driver=13):
        messages = run_quick_start(server, 13)
    assert any("compiling kernels" in text for text in messages) and "its self-test failed" in messages[-1]
    assert "(numba)" in messages[-1] and any(server.base.glob("user/splatent_cache/self_tests/*.json"))
