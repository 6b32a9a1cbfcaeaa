"""A real ComfyUI with this pack installed, for tests and benchmarks."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import aiohttp
import torch
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parents[2]
VAE_FILE = "vae-ft-mse-840000-ema-pruned.safetensors"
_OFFLINE_FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
"""Chromium reaches only the test server. The frontend would otherwise contact its makers' hosts."""


class Graph(dict):
    """An API-format workflow. `add_node` returns a function that maps an output index to a link."""

    def add_node(self, class_type, **inputs):
        node_id = str(len(self) + 1)
        self[node_id] = {"class_type": class_type, "inputs": inputs}
        return lambda index=0: [node_id, index]

    def set_widgets(self, **values):
        """Set the named widgets on every node that has them. Linked inputs are unchanged."""
        for node in self.values():
            node["inputs"] |= {k: v for k, v in values.items() if not isinstance(node["inputs"].get(k, []), list)}
        return self


class Server:
    def __init__(self, base, port, process):
        self.base, self.url, self.process = base, f"http://127.0.0.1:{port}", process

    def call_api(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + route, data, {"Content-Type": "application/json"})
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                return json.loads(response.read() or "{}")
        except HTTPError as error:
            return json.load(error)

    def run_graph(self, graph, on_event=lambda event_type, details: None):
        """Run `graph` and return its output files in node order. `on_event` receives each WebSocket event.

        The type of this pack's own events, such as "splatent.text", is passed without its prefix.
        """
        with ThreadPoolExecutor(1) as pool:  # Playwright may be running an event loop in this thread.
            history_entry = pool.submit(asyncio.run, self._execute_graph(graph, on_event)).result()
        outputs = [history_entry["outputs"].get(node, {}) for node in graph]
        files = [item for output in outputs for items in output.values() for item in items if isinstance(item, dict)]
        return [self.base / file["type"] / file["subfolder"] / file["filename"] for file in files if "filename" in file]

    def run_node(self, class_type, **inputs):
        self.run_graph({"1": {"class_type": class_type, "inputs": inputs}})

    async def _execute_graph(self, graph, on_event):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{self.url}/ws?clientId=tests") as events:
            queued, errors = self.call_api("/prompt", {"prompt": graph, "client_id": "tests"}), []
            if queued.get("error") or queued["node_errors"]:
                raise RuntimeError(json.dumps(queued, ensure_ascii=False))
            async for message in events:
                if message.type == aiohttp.WSMsgType.TEXT:
                    event_type, details = message.json()["type"], message.json()["data"]
                    on_event(event_type.removeprefix("splatent."), details)
                    if event_type in ("execution_error", "execution_interrupted"):
                        errors += [event_type, details["node_type"], details.get("exception_message", "")]
                        errors += details.get("traceback", [])[-3:]
                    if event_type == "executing" and details["node"] is None:
                        break
        if errors:
            raise RuntimeError(" ".join(errors))
        return self.call_api(f"/history/{queued['prompt_id']}")[queued["prompt_id"]]


def _create_link_or_copy(source, target):
    """Copies on Windows, where creating a symlink needs a privilege."""
    if os.name != "nt":
        target.symlink_to(source)
    elif source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*"))
    else:
        shutil.copy(source, target)


@contextmanager
def start_server(base, scenes_directory):
    """Run ComfyUI on a free local port, with `scenes_directory` registered under `splatent_scenes`.

    `base` is its base directory, and may already contain models, inputs and other packs.
    """
    for directory in ("custom_nodes", "models/vae", "input", "output", "user"):
        (base / directory).mkdir(parents=True, exist_ok=True)
    _create_link_or_copy(ROOT, base / "custom_nodes/ComfyUI-Splatent")
    vae = hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    _create_link_or_copy(Path(vae), base / "models/vae" / VAE_FILE)
    (base / "paths.yaml").write_text(f"captures:\n  splatent_scenes: {json.dumps(str(scenes_directory))}\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    comfyui_directory = Path(os.environ.get("COMFYUI_DIR", ROOT / ".venv/ComfyUI"))
    command = [sys.executable, comfyui_directory / "main.py", "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--base-directory", base, "--extra-model-paths-config", base / "paths.yaml"]
    command += ["--disable-api-nodes", "--disable-auto-launch", "--database-url", "sqlite:///:memory:"]
    command += [] if torch.cuda.is_available() else ["--cpu"]
    with (base / "log.txt").open("w") as log, subprocess.Popen(command, cwd=base, stdout=log, stderr=log) as process:
        server = Server(base, port, process)
        try:
            while True:
                assert process.poll() is None, (base / "log.txt").read_text(errors="replace")
                try:
                    server.call_api("/system_stats")
                    break
                except URLError:
                    time.sleep(0.2)
            yield server
        finally:
            process.kill()


def _serve_frontend(page, server, directory):
    """Answer the page's requests for the frontend from `directory`, so that one server can test several versions."""

    def fulfil_request(route):
        path = directory / (urlsplit(route.request.url).path[1:] or "index.html")
        route.fulfill(path=path) if path.is_file() else route.fallback()

    # Chromium treats a fulfilled document as remote, and would ask before it connects to the server's WebSocket.
    page.context.grant_permissions(["local-network-access"], origin=server.url)
    names = "|".join(re.escape(path.name) for path in directory.iterdir())
    page.route(re.compile(f"^{re.escape(server.url)}/($|{names})"), fulfil_request)


@contextmanager
def open_browser_page(server, frontend_directory=None):
    """`frontend_directory` is the `static` directory of a frontend package, in place of the server's own."""
    from playwright.sync_api import sync_playwright

    server.call_api("/api/settings", {"Comfy.TutorialCompleted": True})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM"), args=_OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1800, "height": 1000})
        if frontend_directory:
            _serve_frontend(page, server, frontend_directory)
        page.goto(server.url)
        page.wait_for_function(
            "window.app?.vueAppReady && LiteGraph.registered_node_types.SplatentDecode"
            " && !!app.extensionManager.workflow.activeWorkflow",
            timeout=120_000,
        )
        yield page
        browser.close()
