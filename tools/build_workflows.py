"""Lay out the shipped workflows in a real ComfyUI, and write each in UI format and API format.

Needs the ComfyUI checkout and the browser that the tests use: run the tests once first. Arguments select plans by name.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from workflow_plans import PLANS
from workflow_plans.models import SD_VAE, Model
from workflow_plans.plan import Node, Plan

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.comfy_server import ROOT, open_browser_page, start_server  # noqa: E402


def serialize_node(node: Node) -> dict[str, Any]:
    inputs = {name: value._asdict() if isinstance(value, Model) else value for name, value in node.inputs.items()}
    return node._replace(inputs=inputs)._asdict()


def serialize_plan(plan: Plan) -> dict[str, Any]:
    """The argument of layout_workflow.js: the groups, and the note with its model links."""
    groups = [
        [title, [list(map(serialize_node, column)) for column in columns]] for title, columns in plan.groups.items()
    ]
    links = "".join(f"\n- [{model.name}]({model.url}) in `models/{model.directory}`" for model in plan.models)
    return {"groups": groups, "note": f"{plan.note}\n\n**Models**\n{links}" if links else plan.note}


def main() -> None:
    layout_script = (ROOT / "tools/layout_workflow.js").read_text()
    with tempfile.TemporaryDirectory() as temporary_directory:
        base_directory = Path(temporary_directory)
        for model in {model for plan in PLANS.values() for model in plan.models} - {SD_VAE}:
            (directory := base_directory / "models" / model.directory).mkdir(parents=True, exist_ok=True)
            (directory / model.name).touch()
        with start_server(base_directory, base_directory) as server, open_browser_page(server) as page:
            for name in sys.argv[1:] or PLANS:
                workflows = page.evaluate(layout_script, serialize_plan(PLANS[name]))
                for directory, workflow in zip(("workflows", "workflows/api"), workflows, strict=True):
                    (ROOT / directory / f"splatent_{name}.json").write_text(json.dumps(workflow, indent=1) + "\n")


if __name__ == "__main__":
    main()
