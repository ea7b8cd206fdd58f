"""diffusers pipelines with random weights, built from configs, and LoRA adapters for them."""

import string

import diffusers
import torch
import transformers
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict

SIDE = 16
CLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


def tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: number for number, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16)


def text_encoder(kind=transformers.CLIPTextModel):
    tokens = {"vocab_size": 54, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(transformers.CLIPTextConfig(**CLIP, **tokens, projection_dim=16))


def vae():
    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2, sample_size=SIDE, shift_factor=0.0)


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "cross_attention_dim": 16, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(SIDE, **blocks, **sizes, norm_num_groups=2)


def stable_diffusion():
    """Its safety checker flags every image."""
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    vision = CLIP | {"image_size": SIDE, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(text_config=CLIP, vision_config=vision))
    checker.concept_embeds_weights.data.fill_(-2)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    extractor = transformers.CLIPImageProcessor(size=SIDE, crop_size=SIDE)
    return diffusers.StableDiffusionPipeline(vae(), text_encoder(), tokenizer(), unet(), scheduler, checker, extractor)


def sd3_transformer():
    text = {"joint_attention_dim": 32, "caption_projection_dim": 16, "pooled_projection_dim": 32}
    sizes = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2, "pos_embed_max_size": 8}
    return diffusers.SD3Transformer2DModel(SIDE, in_channels=4, out_channels=4, **sizes, **text)


def stable_diffusion_3():
    first, second = (text_encoder(transformers.CLIPTextModelWithProjection) for _ in range(2))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(
        sd3_transformer(), scheduler, vae(), first, tokenizer(), second, tokenizer(), None, None
    )


def dit_transformer():
    return diffusers.DiTTransformer2DModel(2, 8, out_channels=4, num_layers=1, sample_size=SIDE, patch_size=4)


def dit():
    return diffusers.DiTPipeline(dit_transformer(), vae(), diffusers.DDIMScheduler())


def plain_unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(SIDE, **blocks, norm_num_groups=2, layers_per_block=1)


def ddpm():
    return diffusers.DDPMPipeline(plain_unet(), diffusers.DDPMScheduler())


def lora_config(targets=ATTENTION, alpha=2, **more):
    """Its weights are random, so that it changes the samples."""
    return LoraConfig(r=2, lora_alpha=alpha, target_modules=targets, init_lora_weights=False, **more)


def add_lora(network, targets=ATTENTION, alpha=2):
    """Adapts `network` itself, as training does, and returns the adapter's weights."""
    network.add_adapter(lora_config(targets, alpha))
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if "lora_B" in name:
                parameter.normal_()
    return get_peft_model_state_dict(network)


def as_kohya(prefix, adapter, alpha):
    """kohya's scripts join a layer's path with underscores, and keep each layer's alpha."""
    saved = {}
    for key, value in adapter.items():
        layer, _, matrix = key.removesuffix(".weight").rpartition(".")
        name = f"{prefix}_{layer.replace('.', '_')}"
        saved[f"{name}.{'lora_down' if matrix == 'lora_A' else 'lora_up'}.weight"] = value.contiguous()
        saved[f"{name}.alpha"] = torch.tensor(float(alpha))
    return saved
