"""Which outputs of the running node are connected, and the value of an output that cannot be computed.

This module reads ComfyUI's queue, which is not part of the V3 API. The hidden `prompt` input cannot replace it: it is
empty in `fingerprint_inputs`, so a cached result would lack an output that is connected later.

Only the frame nodes put connections into their fingerprint (see `FrameNode`). A loader must not, because a changed
fingerprint reruns every downstream node, including the fit.
"""

from typing import Any

from comfy_execution.graph_utils import ExecutionBlocker, is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ..splatent_core.errors import SplatentError


class UnavailableOutput(ExecutionBlocker):
    """An output value that makes its consumer fail with `reason` on every run.

    A plain ExecutionBlocker reports its message once. ComfyUI then caches the blocked consumer, and the next run
    succeeds with no result. Raising when ComfyUI reads `message` keeps the consumer out of the cache.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason

    @property
    def message(self) -> str:
        raise SplatentError(self.reason)


def block_output(output_index: int, reason: str) -> UnavailableOutput:
    """Return the value of an output that cannot be computed. Raise instead if this run requires the output."""
    if is_output_required(output_index):
        raise SplatentError(reason)
    return UnavailableOutput(reason)


def is_output_connected(output_index: int) -> bool:
    """Whether any node of the prompt links to this output, even a node that this run does not execute."""
    return _has_consumer(output_index, include_idle=True)


def is_output_required(output_index: int) -> bool:
    """Whether a node that this run executes links to this output."""
    return _has_consumer(output_index, include_idle=False)


def _has_consumer(output_index: int, include_idle: bool) -> bool:
    context = get_executing_context()
    running_items, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    for _, prompt_id, prompt, _, output_node_ids, *_ in running_items:
        if context and prompt_id == context.prompt_id and context.node_id in prompt:
            node_ids = prompt if include_idle else _find_ancestors(prompt, output_node_ids)
            return any([context.node_id, output_index] in prompt[node_id]["inputs"].values() for node_id in node_ids)
    return include_idle  # A node created by node expansion is not in the prompt: compute every output, and raise late.


def _find_ancestors(prompt: dict[str, Any], node_ids: list[str]) -> set[str]:
    """`node_ids` and the ids of all nodes upstream of them."""
    visited, pending = set(), list(node_ids)
    while pending:
        if (node_id := pending.pop()) in prompt and node_id not in visited:
            visited.add(node_id)
            pending += [value[0] for value in prompt[node_id]["inputs"].values() if is_link(value)]
    return visited
