# Exported from notebooks/models/03_latent_attention.md; last synced as 36a2219b4e14.
"""DeepSeek's multi-token predictor: an EAGLE head that lives in the target's own checkpoint."""

from torch import nn
from vllm.config import VllmConfig

from ascend_ref.device.base import Device
from ascend_ref.speculation.models import Eagle


class Predictor(Eagle):
    def __init__(self, config: VllmConfig, device: Device, target: nn.Module) -> None:
        super().__init__(config, device, target)
        for layer in self.model.model.layers.values():
            layer.mtp_block.layer_idx = 0  # in float16, only layer 0 scales its residual stream
