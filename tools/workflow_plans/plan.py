"""The structure of a plan, and the nodes that several plans share."""

from typing import Any, NamedTuple

from .models import SD_VAE, Model


class Node(NamedTuple):
    key: str
    class_type: str
    inputs: dict[str, Any]
    title: str = ""
    is_collapsed: bool = False


class Plan(NamedTuple):
    note: str
    groups: dict[str, list[list[Node]]]
    """Columns of nodes, by group title. A video preview grows with its aspect ratio, so it must end its column."""

    @property
    def nodes(self) -> list[Node]:
        return [node for columns in self.groups.values() for column in columns for node in column]

    @property
    def models(self) -> list[Model]:
        return [value for node in self.nodes for value in node.inputs.values() if isinstance(value, Model)]


def create_node(key: str, class_type: str, title: str = "", /, **inputs: Any) -> Node:
    """An input value "@key" links to output 0 of the node with that key, and "@key.2" to its output 2.

    A list applies each of its values in turn, so a linked widget can have a value for when the link is removed.
    """
    return Node(key, class_type, inputs, title)


def create_collapsed_node(key: str, class_type: str, title: str = "", /, **inputs: Any) -> Node:
    """For a node that has nothing for the user to set."""
    return Node(key, class_type, inputs, title, is_collapsed=True)


def create_fit_node(views: str = "@load", preset: str = "fast") -> Node:
    return create_node("fit", "SplatentFitGaussians", views=views, preset=preset)


def create_path_node(**inputs: Any) -> Node:
    return create_node("path", "SplatentCameraPath", **({"scene": "@fit", "frames": 24} | inputs))


def create_refine_node(key: str = "refine", **inputs: Any) -> Node:
    return create_node(key, "SplatentReferenceRefine", **({"scene": "@fit", "cameras": "@path"} | inputs))


def create_decode_node(latent: str) -> Node:
    return create_node("decode", "SplatentDecode", latent=latent, vae="@vae")


def create_vae_node(model: Model = SD_VAE) -> Node:
    return create_node("vae", "VAELoader", vae_name=model)


def create_save_node(name: str) -> Node:
    return create_node("save", "SaveVideo", video="@video", filename_prefix=f"splatent/{name}")


def create_video_nodes(name: str, images: str = "@decode", **inputs: Any) -> list[Node]:
    return [create_node("video", "CreateVideo", images=images, **({"fps": 12} | inputs)), create_save_node(name)]


def create_render_nodes(name: str, scene: str = "@fit", **inputs: Any) -> list[Node]:
    return [create_node("video", "SplatentRenderVideo", scene=scene, cameras="@path", **inputs), create_save_node(name)]


def create_prompt_nodes(clip: str, positive: str, negative: str) -> list[Node]:
    return [
        create_node("positive", "CLIPTextEncode", "Prompt", clip=clip, text=positive),
        create_collapsed_node("negative", "CLIPTextEncode", "Negative prompt", clip=clip, text=negative),
    ]


def create_sampler_node(**inputs: Any) -> Node:
    return create_node("sampler", "KSampler", **({"model": "@model"} | inputs), seed=0, control_after_generate="fixed")


def create_video_loader_node(**inputs: Any) -> Node:
    return create_node("load", "SplatentLoadViews", folder="demo video (built in)", **inputs)


LOAD_VIEWS = create_node("load", "SplatentLoadViews")
SCENE_GROUP = {"1. Photos to a scene": [[create_vae_node(), LOAD_VIEWS, create_fit_node()]]}
