"""Writes the stored features that DINOv2 is tested against: python -m tests.dinov2_reference.

They come from transformers' implementation and Meta's weights, and share no code with gpucopy.
"""

from pathlib import Path

import numpy as np
import torch

STORED = Path(__file__).parent / "stored" / "dinov2-small-by-transformers.npy"
TOKENS = [0, 1, 16, 137, 256]  # the class token, and patches in three corners and near the centre


def pictures():
    """uint8 (2, 3, 224, 224) from whole-number arithmetic, and so the same everywhere: rings, and a chequered ramp."""
    y, x = torch.meshgrid(torch.arange(224), torch.arange(224), indexing="ij")
    rings = [((x - 60 * channel) ** 2 + (y - 90) ** 2) // 40 % 256 for channel in range(3)]
    chequers = [(x // 20 + y // 33) % 2 * 150 + y // 3, x, 255 - y]
    return torch.stack([torch.stack(rings), torch.stack(chequers)]).to(torch.uint8)


if __name__ == "__main__":
    from transformers import AutoImageProcessor, Dinov2Model

    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small", do_resize=False, do_center_crop=False)
    model = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    with torch.no_grad():
        np.save(STORED, model(**processor(list(pictures()), return_tensors="pt")).last_hidden_state[:, TOKENS].numpy())
