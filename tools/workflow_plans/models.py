"""The model files that the workflows name, and where to download them."""

from typing import NamedTuple

_WAN = "Comfy-Org/Wan_2.1_ComfyUI_repackaged"
_KIJAI = "Kijai/WanVideo_comfy"


class Model(NamedTuple):
    """The fields are those of an entry in a node's `models` property."""

    name: str
    url: str
    directory: str
    """Under ComfyUI's models directory."""


def define_model(directory: str, repository: str, path: str, name: str = "") -> Model:
    """`name` is the local file name, if it differs from that on the hub."""
    return Model(name or path.rpartition("/")[2], f"https://huggingface.co/{repository}/resolve/main/{path}", directory)


def define_split_model(directory: str, repository: str, name: str) -> Model:
    """A file of one of Comfy-Org's repackaged models."""
    return define_model(directory, repository, f"split_files/{directory}/{name}")


SD_VAE = define_model("vae", "stabilityai/sd-vae-ft-mse-original", "vae-ft-mse-840000-ema-pruned.safetensors")
SD15 = define_model("checkpoints", "Comfy-Org/stable-diffusion-v1-5-archive", "v1-5-pruned-emaonly-fp16.safetensors")
DEPTH_CONTROLNET = define_model(
    "controlnet", "comfyanonymous/ControlNet-v1-1_fp16_safetensors", "control_v11f1p_sd15_depth_fp16.safetensors"
)
REFINER = define_model("diffusion_models", "orhir/Splatent", "splatent_checkpoint.pkl", "splatent_checkpoint.pt")
SD_TURBO_TEXT_ENCODER = define_model("text_encoders", "stabilityai/sd-turbo", "text_encoder/model.fp16.safetensors")

DEPTH_ANYTHING = define_model(
    "geometry_estimation", "Comfy-Org/Depth-Anything-3", "geometry_estimation/depth_anything_3_base.safetensors"
)
MOGE = define_model("geometry_estimation", "Comfy-Org/MoGe", "geometry_estimation/moge_2_vitl_normal_fp16.safetensors")

WAN_VAE = define_split_model("vae", _WAN, "wan_2.1_vae.safetensors")
WAN_TEXT_ENCODER = define_split_model("text_encoders", _WAN, "umt5_xxl_fp8_e4m3fn_scaled.safetensors")
WAN_VISION_ENCODER = define_split_model("clip_vision", _WAN, "clip_vision_h.safetensors")
VACE = define_split_model("diffusion_models", _WAN, "wan2.1_vace_1.3B_fp16.safetensors")
VACE_LORA = define_model("loras", _KIJAI, "Wan21_CausVid_bidirect2_T2V_1_3B_lora_rank32.safetensors")
WAN_I2V = define_split_model("diffusion_models", _WAN, "wan2.1_i2v_480p_14B_fp16.safetensors")
WAN_I2V_LORA = define_model("loras", _KIJAI, "Lightx2v/lightx2v_I2V_14B_480p_cfg_step_distill_rank64_bf16.safetensors")
UNI3C = define_model("model_patches", _KIJAI, "Wan21_Uni3C_controlnet_fp16.safetensors")

KLEIN = define_model("diffusion_models", "black-forest-labs/FLUX.2-klein-4b-fp8", "flux-2-klein-4b-fp8.safetensors")
KLEIN_TEXT_ENCODER = define_split_model("text_encoders", "Comfy-Org/z_image_turbo", "qwen_3_4b.safetensors")
FLUX2_VAE = define_split_model("vae", "Comfy-Org/flux2-dev", "flux2-vae.safetensors")
