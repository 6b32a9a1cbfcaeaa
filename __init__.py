"""ComfyUI's entry point."""

from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported here because pytest also imports this file, without ComfyUI.
    from .nodes import SplatentExtension

    return SplatentExtension()
