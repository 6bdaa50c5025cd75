# Exported from notebooks/scaling/09_controls.md; last synced as 9ed8d485c581.
"""The worker that vLLM starts: the plain one, with every control."""

import torch
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from ascend_ref.controls import refuse
from ascend_ref.controls.fit import fitting
from ascend_ref.controls.profile import ProfiledWorker
from ascend_ref.controls.updates import UpdatingWorker
from ascend_ref.runner.batch import padding

logger = init_logger("vllm.ascend_ref")


class ControlledWorker(UpdatingWorker, ProfiledWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with fitting(self.hardware):
            super().load_model(load_dummy_weights=load_dummy_weights)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if self.cache_config.num_gpu_blocks_override:
            wanted = max((tensor.size for tensor in kv_cache_config.kv_cache_tensors), default=0)
            if wanted > self.hardware.spare_bytes(1.0):
                refuse("num_gpu_blocks_override", f"{wanted:,} bytes do not fit. Lower it")
        super().initialize_from_config(kv_cache_config)

    @torch.inference_mode()
    def probe_forward(self) -> str | None:
        """For `/health_generate`: None if the model can run, and otherwise why not."""
        try:
            forward = self.runner.forward
            forward.call(forward.upload(forward.lay_out(padding(2, 2))))
            self.synchronize_device()
        except Exception as error:
            return repr(error)
        return None

    def checkpoint_prepare(self) -> None:
        """The cache is released by now. To raise would leave the engine paused for good."""
        logger.warning("The engine is paused, but its process is not fit for a snapshot")

    def checkpoint_restore(self) -> None:
        """Nothing more was released, and the engine wakes the rest itself."""

    def start_draft_weight_update(self) -> None:
        refuse("An update of the drafter", "it is not built. A stale drafter costs only speed")

    def save_tensorized_model(self, tensorizer_config: object) -> None:
        refuse("save_tensorized_model", "it is not built. Use save_sharded_state")

    def update_config(self, overrides: object) -> None:
        refuse("update_config", "it is not built. Give reload_weights a weights_path")
