"""Shows log messages, errors and the remaining time on the running node, because few users read the console.

`web/node_text.js` receives the text.
"""

import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ..splatent_core.errors import SplatentError
from .directories import get_scene_roots
from .validation import validate_values

_TEXT_EVENT, _TEXT_UI_KEY = "splatent.text", "splatent_text"


class _NodeText(logging.Handler):
    """The text of one execution of a node. Warnings accumulate, and an info record replaces the status line."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self.status = self.remaining_time = ""
        self._context = get_executing_context()

    def emit(self, record: logging.LogRecord) -> None:
        self.status = record.getMessage().removeprefix("Splatent: ")
        if record.levelno >= logging.WARNING:
            self.warnings, self.status = [*self.warnings, self.status], ""
        self.send_status()

    def send_status(self) -> None:
        self.send_lines([*self.warnings, self.status, self.remaining_time.capitalize()], is_running=True)

    def send_lines(self, lines: list[str], is_running: bool = False, is_error: bool = False) -> None:
        if self._context:
            message = {"prompt_id": self._context.prompt_id, "node": self._context.node_id}
            message |= {"text": "\n".join(_format_lines(lines)), "is_running": is_running, "is_error": is_error}
            PromptServer.instance.send_sync(_TEXT_EVENT, message, PromptServer.instance.client_id)


_running_text = ContextVar[_NodeText | None]("running_text", default=None)


def _format_lines(lines: list[str]) -> list[str]:
    """Drop empty lines, and make paths relative to ComfyUI's directories."""
    for root in get_scene_roots():
        lines = [line.replace(f"{root}{os.sep}", "") for line in lines]
    return list(filter(None, lines))


def set_node_text(text: str) -> None:
    """Set the running node's status line. It lasts until the next call or log record, or until the node ends."""
    if node_text := _running_text.get():
        node_text.status = text
        node_text.send_status()


def set_node_remaining_time(text: str) -> None:
    """Set the line below the running node's status line."""
    if (node_text := _running_text.get()) and text != node_text.remaining_time:
        node_text.remaining_time = text
        node_text.send_status()


def send_node_message(text: str) -> None:
    """Add a line to the running node that persists after it finishes. It is logged as a warning for that reason."""
    logging.getLogger("splatent").warning("Splatent: %s", text)


def with_node_reporting[Execute: Callable[..., io.NodeOutput]](execute: Execute) -> Execute:
    """Decorate a node's `execute`: validate its inputs, and display log records and SplatentErrors on the node.

    The warnings are also stored in the output's `ui`, which ComfyUI caches with the result and sends on every run.
    """

    @wraps(execute)
    def execute_with_reporting(node: Any, /, **inputs: Any) -> io.NodeOutput:
        logger, node_text = logging.getLogger("splatent"), _NodeText()
        logger.setLevel(logging.INFO)
        logger.addHandler(node_text)
        token = _running_text.set(node_text)
        try:
            validate_values(node, inputs)
            output = execute(node, **inputs)
        except SplatentError as error:
            node_text.send_lines([str(error)], is_error=True)
            raise
        except BaseException:  # Cancellation is not an Exception.
            node_text.send_lines([])
            raise
        finally:
            _running_text.reset(token)
            logger.removeHandler(node_text)
        node_text.send_lines(node_text.warnings)
        ui = output.ui if isinstance(output.ui, dict | None) else output.ui.as_dict()
        # The lines are nested, as ComfyUI lists a string that ends in ".gltf" among the job's files.
        output.ui = (ui or {}) | {_TEXT_UI_KEY: [_format_lines(node_text.warnings)]}
        return output

    return cast(Execute, execute_with_reporting)
