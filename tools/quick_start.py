"""Run the quick start in a ComfyUI of its own, and print what its nodes show. Four frames keep a CPU's VAE brief."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
from support.comfy_server import Graph, start_server  # noqa: E402

if __name__ == "__main__":
    graph = Graph(json.loads((ROOT / "workflows/api/splatent_quick_start.json").read_bytes())).set_widgets(frames=4)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base,
        start_server(Path(base), Path(base)) as server,
    ):
        for file in server.run_graph(graph, lambda kind, details: kind == "text" and print(ascii(details["text"]))):
            print("Wrote", ascii(shutil.copy(file, ROOT.parent)))
