"""Fine-tunes a diffusion model on a few images with LoRA, in an Accelerate loop that watches for copies.

    python scripts/finetune_lora.py pretrain --images torchvision:CIFAR10:train --out runs/base
    python scripts/finetune_lora.py finetune --pipeline runs/base --images photos --out runs/lora

`accelerate launch` runs it on several devices. The model is small enough for a CPU. See docs/fine-tuning.md.
"""

from collections.abc import Iterator

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from jsonargparse import auto_cli
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

import gpucopy
from gpucopy.bench.data import read_all
from gpucopy.settings import Settings

SIDE, BATCH = 32, 12
ADAPTED_LAYERS = ["conv_in", "conv1", "conv2", "conv", "conv_shortcut", "conv_out", "time_emb_proj"]
SAMPLING = {"num_inference_steps": 20, "eta": 1.0}


def read_images(source: str) -> Tensor:
    """Any gpucopy source, resized and cropped to uint8 (n, 3, 32, 32)."""
    images = read_all(source, "train", Settings(resize=SIDE, crop=SIDE))
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def train(
    accelerator: Accelerator, unet: nn.Module, scheduler: DDIMScheduler, images: Tensor, steps: int, rate: float
) -> Iterator[int]:
    """Trains `unet` to predict the velocity of noisy images. Yields 0, and then the number of each step it has made."""
    trainable = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, rate, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, total_steps=steps, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    unet, optimizer = accelerator.prepare(unet.to(memory_format=torch.channels_last), optimizer)
    yield 0
    for step in range(1, steps + 1):
        clean = images[torch.randint(len(images), (BATCH,))].to(accelerator.device) / 127.5 - 1
        noise = torch.randn_like(clean)
        # More often at high noise, where it is decided what the picture will show.
        times = (torch.rand(BATCH, device=clean.device).sqrt() * len(scheduler)).long()
        predicted = unet(scheduler.add_noise(clean, noise, times), times).sample
        accelerator.backward(nn.functional.mse_loss(predicted, scheduler.get_velocity(clean, noise, times)))
        accelerator.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield step


def pretrain(*, images: str, out: str, steps: int = 500) -> None:
    """Train a small base pipeline from nothing."""
    accelerator = Accelerator()
    set_seed(0, device_specific=True)
    blocks = {"down_block_types": ["DownBlock2D"] * 4, "up_block_types": ["UpBlock2D"] * 4, "add_attention": False}
    unet = UNet2DModel(SIDE, block_out_channels=(16, 32, 64, 64), layers_per_block=1, norm_num_groups=8, **blocks)
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", timestep_spacing="trailing"
    )
    for _ in train(accelerator, unet, scheduler, read_images(images), steps, rate=2e-3):
        pass
    if accelerator.is_main_process:
        DDIMPipeline(unet.to(memory_format=torch.contiguous_format), scheduler).save_pretrained(out)


def finetune(*, pipeline: str, images: str, out: str, steps: int = 3000, every: int = 500, samples: int = 48) -> None:
    """Train an adapter for a pipeline that `pretrain` made. Measure copying and save it after `every` steps."""
    accelerator = Accelerator()
    set_seed(0, device_specific=True)
    base = DDIMPipeline.from_pretrained(pipeline)
    base.set_progress_bar_config(disable=True)
    adapted = get_peft_model(base.unet, LoraConfig(r=16, lora_alpha=16, target_modules=ADAPTED_LAYERS))

    metric = gpucopy.MemorizationMetric(train=images, backbone="pixels", resize=SIDE, crop=SIDE)
    metric.prepare()
    for step in train(accelerator, adapted, base.scheduler, read_images(images), steps, rate=4e-3):
        if step % every:
            continue
        noise = torch.Generator().manual_seed(accelerator.process_index)  # the same each time, and not training's
        metric.update(base(samples // accelerator.num_processes, noise, **SAMPLING).images)
        accelerator.print(f"step {step}: copy rate {metric.compute()['copy_rate']:.0%}", flush=True)
        metric.reset()
        if accelerator.is_main_process:
            adapted.save_pretrained(f"{out}/checkpoint-{step}")


if __name__ == "__main__":
    auto_cli([pretrain, finetune], as_positional=False)
