"""Small models with random weights, in ComfyUI's own architectures."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import folder_paths
import torch
from comfy_api.latest import io
from safetensors.torch import save_file


def get_model_path(relative_path):
    (path := Path(folder_paths.models_dir, relative_path)).parent.mkdir(exist_ok=True)
    return path


def create_random_weights(module):
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, value in module.state_dict().items():
        standard_deviation = (value.numel() / len(value)) ** -0.5 if value.ndim > 1 else 0.02
        is_gain = value.ndim < 2 and name.endswith("weight") or name.endswith("gamma")
        weights[name] = is_gain + standard_deviation * torch.randn(value.shape, generator=generator)
    return weights


def write_sd15():
    """Write a small random checkpoint and ControlNet under the file names in the shipped workflows."""
    import comfy.ops
    from comfy.cldm.cldm import ControlNet
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
    from comfy.sd1_clip import SDClipModel

    shape = {"image_size": 32, "in_channels": 4, "model_channels": 320, "channel_mult": [1], "num_res_blocks": [1]}
    shape |= {"use_spatial_transformer": True, "context_dim": 768, "num_heads": 8, "legacy": False}
    shape |= {"transformer_depth": [1], "transformer_depth_middle": 1, "transformer_depth_output": [1, 1]}
    unet = create_random_weights(UNetModel(out_channels=4, **shape))
    unet = {name: value * (0.01 if name.startswith("out.2") else 1) for name, value in unet.items()}
    control = create_random_weights(ControlNet(hint_channels=3, operations=comfy.ops.disable_weight_init, **shape))
    text = {name: torch.zeros(value.shape, dtype=torch.half) for name, value in SDClipModel().state_dict().items()}
    checkpoint = {f"model.diffusion_model.{name}": value for name, value in unet.items()}
    checkpoint |= {f"cond_stage_model.{name}": value for name, value in text.items()}
    save_file(checkpoint, get_model_path("checkpoints/v1-5-pruned-emaonly-fp16.safetensors"))
    save_file(control, get_model_path("controlnet/control_v11f1p_sd15_depth_fp16.safetensors"))
    return io.NodeOutput()


def write_depth_model():
    """Write a small random Depth Anything 3 that predicts identity rotations and a 1 radian field of view."""
    import comfy.ops
    from comfy.ldm.depth_anything_3.model import DepthAnything3Net

    shape = {"backbone_name": "vits", "out_layers": [5, 7, 9, 11], "alt_start": 4, "qknorm_start": 4, "rope_start": 4}
    shape |= {"cat_token": True, "head_type": "dualdpt", "head_dim_in": 768, "head_output_dim": 2, "head_features": 64}
    shape |= {"head_out_channels": [48, 96, 192, 384], "has_cam_dec": True}
    weights = create_random_weights(DepthAnything3Net(**shape, operations=comfy.ops.disable_weight_init))
    for name in weights:
        if name.startswith(("cam_dec.fc_qvec", "cam_dec.fc_fov", "head.scratch.output_conv2.2")):
            weights[name] *= 0.001
    weights["cam_dec.fc_qvec.bias"][3] = weights["cam_dec.fc_fov.0.bias"][:] = 1
    save_file(weights, get_model_path("geometry_estimation/depth_anything_3_base.safetensors"))
    return io.NodeOutput()


def write_wan():
    """Write a small random VACE model and VAE under the file names in the shipped workflows."""
    import comfy.ops
    from comfy.ldm.wan.model import VaceWanModel
    from comfy.ldm.wan.vae import WanVAE

    shape = {"dim": 128, "ffn_dim": 64, "num_heads": 1, "num_layers": 2, "vace_layers": 1, "vace_in_dim": 96}
    weights = create_random_weights(VaceWanModel(**shape, operations=comfy.ops.disable_weight_init))
    save_file(weights, get_model_path("diffusion_models/wan2.1_vace_1.3B_fp16.safetensors"))
    write_wan_lora("Wan21_CausVid_bidirect2_T2V_1_3B_lora_rank32.safetensors")
    vae = WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    save_file(create_random_weights(vae), get_model_path("vae/wan_2.1_vae.safetensors"))
    return io.NodeOutput()


def write_wan_lora(name):
    factors = {"down": torch.full((1, 128), 0.1), "up": torch.full((128, 1), 0.1)}
    weights = {f"diffusion_model.blocks.0.self_attn.q.lora_{key}.weight": value for key, value in factors.items()}
    save_file(weights, get_model_path(f"loras/{name}"))


def write_uni3c():
    """Write a small random image-to-video Wan, its LoRA and a Uni3C ControlNet."""
    import comfy.ops
    from comfy.ldm.wan.model import WanModel
    from comfy.ldm.wan.uni3c import WanUni3CControlnet

    shape = {"dim": 128, "ffn_dim": 64, "num_layers": 2, "operations": comfy.ops.disable_weight_init}
    weights = create_random_weights(WanModel(model_type="i2v", in_dim=36, num_heads=1, **shape))
    save_file(weights, get_model_path("diffusion_models/wan2.1_i2v_480p_14B_fp16.safetensors"))
    write_wan_lora("lightx2v_I2V_14B_480p_cfg_step_distill_rank64_bf16.safetensors")
    network = WanUni3CControlnet(conv_out_dim=128, time_embed_dim=128, out_proj_dim=128, mid_channels=8, **shape)
    save_file(create_random_weights(network), get_model_path("model_patches/Wan21_Uni3C_controlnet_fp16.safetensors"))


def write_moge():
    """Write a small random MoGe-2 whose mask is valid everywhere."""
    import comfy.ops
    from comfy.cli_args import args
    from comfy.ldm.moge.model import MoGeModel, MoGeModelV2

    # On a CPU, ComfyUI's MoGe runs only with --fp32-text-enc. Apply that flag to MoGe alone.
    MoGeModel.__init__ = patch.object(args, "fp32_text_enc", True)(MoGeModel.__init__)

    def define_stack(input_dims, output_dim):
        shape = {"dim_in": input_dims, "dim_res_blocks": [4] * 5, "dim_out": [None] * 4 + [output_dim]}
        shape |= {"res_block_in_norm": "none", "res_block_hidden_norm": "none"}
        return shape | {"resamplers": ["conv_transpose"] * 4, "num_res_blocks": [0] * 5}

    backbone = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 4, "layer_norm_eps": 1e-6}
    encoder = {"backbone": backbone | {"use_swiglu_ffn": False}, "intermediate_layers": range(4), "dim_out": 4}
    stacks = define_stack([6, 2, 2, 2, 2], None), define_stack([4] * 5, 3), define_stack([4] * 5, 1)
    network = MoGeModelV2(encoder, *stacks, {"dims": [64, 1]}, operations=comfy.ops.disable_weight_init)
    weights = create_random_weights(network) | dict(network.named_buffers())
    for name in ("points_head.output_blocks.4.weight", "mask_head.output_blocks.4.weight"):
        weights[name] *= 0.001
    weights["mask_head.output_blocks.4.bias"][:] = 5
    save_file(weights, get_model_path("geometry_estimation/moge_2_vitl_normal_fp16.safetensors"))


def write_klein():
    """Write a small random FLUX.2 and a random VAE for it."""
    import comfy.ops
    from comfy.ldm.flux.model import Flux

    shape = {"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "context_in_dim": 4096, "hidden_size": 128}
    shape |= {"mlp_ratio": 3.0, "num_heads": 1, "depth": 1, "depth_single_blocks": 1, "axes_dim": [32] * 4}
    shape |= {"theta": 2000, "patch_size": 1, "qkv_bias": False, "guidance_embed": False, "txt_ids_dims": [3]}
    shape |= {"global_modulation": True, "mlp_silu_act": True, "ops_bias": False}
    weights = create_random_weights(Flux(**shape, operations=comfy.ops.disable_weight_init))
    save_file(weights, get_model_path("diffusion_models/flux-2-klein-4b-fp8.safetensors"))
    save_file(create_vae_weights("Flux2"), get_model_path("vae/flux2-vae.safetensors"))


def mock_large_encoders():
    """Make an empty file load as an encoder with constant output. ComfyUI fixes these encoders' sizes, at gigabytes."""
    import comfy.clip_vision
    import comfy.sd

    for name in ("umt5_xxl_fp8_e4m3fn_scaled", "qwen_3_4b"):
        get_model_path(f"text_encoders/{name}.safetensors").touch()
    get_model_path("clip_vision/clip_vision_h.safetensors").touch()
    text_encoder = SimpleNamespace(tokenize=str, encode_from_tokens_scheduled=lambda _: [[torch.ones(1, 8, 4096), {}]])
    embedding = SimpleNamespace(penultimate_hidden_states=torch.ones(1, 257, 1280))
    load_clip = comfy.sd.load_clip

    def load_text_encoder(ckpt_paths, **options):
        return load_clip(ckpt_paths, **options) if Path(ckpt_paths[0]).stat().st_size else text_encoder

    comfy.sd.load_clip = load_text_encoder
    comfy.clip_vision.load = lambda _: SimpleNamespace(encode_image=lambda image, crop: embedding)


def create_family_vae(family):
    import comfy.sd

    return io.NodeOutput(comfy.sd.VAE(create_vae_weights(family)))


def create_vae_weights(family):
    """Random weights for ComfyUI's VAE architecture of the model family."""
    from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine
    from comfy.ldm.wan.vae import WanVAE

    shape = {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4]}
    shape |= {"num_res_blocks": 2, "attn_resolutions": [], "dropout": 0.0}
    if family in ("Wan21", "QwenImage"):
        module = WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    elif family == "Flux":
        module_path = "comfy.ldm.modules.diffusionmodules.model"
        module = AutoencodingEngine(
            regularizer_config={"target": "comfy.ldm.models.autoencoder.DiagonalGaussianRegularizer"},
            encoder_config={"target": f"{module_path}.Encoder", "params": shape | {"z_channels": 16}},
            decoder_config={"target": f"{module_path}.Decoder", "params": shape | {"z_channels": 16}},
        )
    else:
        extra = {"z_channels": 32, "batch_norm_latent": True} if family == "Flux2" else {"z_channels": 4}
        module = AutoencoderKL(ddconfig=shape | extra, embed_dim=extra["z_channels"])
    weights = create_random_weights(module)
    return weights | {name: torch.ones_like(value) for name, value in weights.items() if name.endswith("running_var")}


def create_family_model(family):
    """A MODEL with the family's latent format, whose network checks its input shape and returns zeros."""
    import comfy.model_base
    import comfy.model_patcher
    import comfy.supported_models

    class Network(torch.nn.Linear):
        dtype = torch.float32

        def forward(self, x, *_, **__):
            assert x.shape[1] == config.latent_format.latent_channels
            assert x.ndim == 2 + config.latent_format.latent_dimensions
            return torch.zeros_like(x)

    config = comfy.supported_models.SD15({"disable_unet_model_creation": True})
    config.latent_format = getattr(comfy.supported_models, {"Wan21": "WAN21_T2V"}.get(family, family)).latent_format()
    model = comfy.model_base.BaseModel(config)
    model.diffusion_model = Network(1, 1)
    return io.NodeOutput(comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu")))
