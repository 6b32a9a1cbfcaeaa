"""Load Views and Estimate Cameras on one video."""

import pytest
from support.comfy_server import Graph
from support.graphs import evaluate_links


@pytest.mark.slow
def test_both_nodes_share_one_solve_of_a_time_range(server):
    def count_solves():
        return len(list(server.base.glob("user/splatent_cache/cameras/*")))

    graph, times, initial_count = Graph(), {"start_time": 0.15, "end_time": 0.65}, count_solves()
    loaded = graph.add_node("SplatentLoadViews", folder="my_video.mp4", max_side=96, **times)
    video = graph.add_node("LoadVideo", file="my_video.mp4")()
    estimated = graph.add_node("SplatentEstimateCameras", video=video, max_side=128, max_views=3, **times)
    assert [len(batch) for batch in evaluate_links(server, graph, loaded(2), estimated(2))] == [5, 3]
    assert count_solves() == initial_count + 1
