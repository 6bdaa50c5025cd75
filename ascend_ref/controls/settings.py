# Exported from notebooks/scaling/08_scheduling.md; last synced as a18d68f1c46e.
"""What `--additional-config` may say, and the options of the controls that we refuse."""

from typing import Literal

from pydantic import BaseModel, Field, ValidationError
from vllm.config import VllmConfig

from ascend_ref.limits import Limit

POLICIES = {"prefill_first": "PrefillFirst", "paced": "Paced"}


class Settings(BaseModel, extra="forbid", strict=True):
    scheduling: Literal["default", "prefill_first", "paced"] = "default"
    target_token_ms: float = Field(50.0, gt=0, allow_inf_nan=False)
    step_profile: bool = False


def read_settings(config: VllmConfig) -> Settings:
    try:
        settings = Settings.model_validate(config.additional_config)
    except ValidationError as error:
        found = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        keys = ", ".join(Settings.model_fields)
        raise ValueError(f"additional_config is refused ({found}). Its keys are {keys}") from None
    if "target_token_ms" in settings.model_fields_set and settings.scheduling != "paced":
        raise ValueError('additional_config has target_token_ms, but scheduling is not "paced"')
    return settings


def policy_scheduler(config: VllmConfig) -> str | None:
    """The scheduler that these settings and LoRA need, or None if vLLM's own will do."""
    kind = "Async" if config.scheduler_config.async_scheduling else ""
    if policy := POLICIES.get(read_settings(config).scheduling):
        return f"ascend_ref.controls.scheduling.{kind}{policy}"
    return f"ascend_ref.lora.scheduler.{kind}AdapterScheduler" if config.lora_config else None


def limits(config: VllmConfig) -> list[Limit]:
    """The limits of sleep, profiles, weight updates and the policies."""
    cuda, chunks = "it is CUDA's", "paced scheduling cuts prompts to fit"
    rows: list[Limit] = [
        ("model_config.sleep_mode_backend", ["cumem"], "the device has one way to sleep"),
        ("model_config.enable_nccl_comm_suspend", [False], cuda),
        ("model_config.checkpoint_prepare_on_startup", [False], cuda),
        ("profiler_config.profiler", [None, "torch"], "the others are CUDA's"),
        ("profiler_config.torch_profiler_activities", [None], "it records all that it can"),
        ("profiler_config.detailed_trace_annotation", [False], "traces name only the stages"),
    ]
    if config.weight_transfer_config:
        rows += [("weight_transfer_config.backend", ["inproc", "file"], "others are not built")]
    if scheduler := policy_scheduler(config):
        rows += [("scheduler_config.scheduler_cls", [scheduler], "LoRA or the policy needs it")]
    if read_settings(config).scheduling == "paced":
        rows += [("scheduler_config.enable_chunked_prefill", [True], chunks)]
        rows += [("scheduler_config.disable_chunked_mm_input", [False], chunks)]
    return rows
