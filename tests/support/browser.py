"""Actions on ComfyUI's page. A `node` is a JavaScript expression."""

import json
from uuid import uuid4

from support.comfy_server import ROOT


def get_node_expression(class_type):
    return f"app.graph.findNodesByType('{class_type}')[0]"


def get_widget_expression(node, name):
    return f"{node}.widgets.find(widget => widget.name == '{name}')"


def open_template(page, name):
    page.evaluate("w => app.loadGraphData(w)", json.loads((ROOT / f"workflows/splatent_{name}.json").read_text()))
    page.keyboard.press("Escape")


def open_graph(page, graph, name, workflow_id=None):
    """Open an API-format graph in a new tab, as a workflow with its nodes in a row at full size."""
    page.evaluate("graph => app.loadApiJson(graph, 'imported')", graph)
    _wait_for_tab(page, "imported")
    page.evaluate(
        """([name, id]) => {
            const workflow = {...app.graph.serialize(), id, extra: {ds: {scale: 1, offset: [0, 0]}}};
            workflow.nodes.forEach((node, index) => (node.pos = [100 + 420 * index, 200]));
            return app.loadGraphData(workflow, true, true, name);
        }""",
        [name, str(workflow_id or uuid4())],
    )
    _wait_for_tab(page, name)


def _wait_for_tab(page, name):
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", arg=name)


def switch_tab(page, name):
    page.get_by_text(name, exact=True).first.click()
    _wait_for_tab(page, name)


def set_widget_value(page, node, name, value):
    """Set a widget and call its callback, as a user's edit does."""
    page.evaluate(
        f"value => ((w) => {{ w.value = value; w.callback?.(value); }})({get_widget_expression(node, name)})", value
    )


def queue_prompt(page):
    """Press Run. `wait_for_outcome` gives the result."""
    page.evaluate(
        """() => {
            window.outcome = undefined;
            for (const eventType of ["execution_success", "execution_error", "execution_interrupted"])
                app.api.addEventListener(eventType, () => (window.outcome = eventType), {once: true});
            app.extensionManager.command.execute("Comfy.QueuePrompt");
        }"""
    )


def wait_for_outcome(page):
    """Return "execution_success", "execution_error" or "execution_interrupted"."""
    return page.wait_for_function("window.outcome", timeout=300_000, polling=100).json_value()


def run_prompt(page):
    queue_prompt(page)
    return wait_for_outcome(page)


def wait_for_node_text(page, node, pattern):
    """Wait until the node's whole text matches the regular expression `pattern`, and return it."""
    text = f"({get_widget_expression(node, 'splatent_text')}?.value ?? '')"
    page.wait_for_function(f"p => new RegExp(`^(${{p}})$`, 's').test({text})", arg=pattern, timeout=60_000, polling=100)
    return page.evaluate(text)


def drop_files(page, node, *paths):
    """Simulate a drag and drop from the desktop onto the node's title bar."""
    page.evaluate("app.canvas.draw(true, true)")  # Until a redraw positions it, a note's element may cover the node.
    x, y = page.evaluate(f"app.canvasPosToClientPos([{node}.pos[0] + 150, {node}.pos[1] - 15])")
    session, data = page.context.new_cdp_session(page), {"items": [], "files": [*map(str, paths)]}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent", {"type": event_type, "x": x, "y": y, "data": data | {"dragOperationsMask": 1}}
        )
