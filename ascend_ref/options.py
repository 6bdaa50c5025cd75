# Exported from notebooks/engine/03_options.md; last synced as 4fc7ad29f330.
"""Our defaults for vLLM's options, and the refusal of every option that we would ignore."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter

import torch
from vllm import envs
from vllm.config import (
    AttentionConfig,
    CompilationMode,
    CUDAGraphMode,
    KernelConfig,
    PassConfig,
    VllmConfig,
)

from ascend_ref import reproducible
from ascend_ref.compat import is_runtime_default
from ascend_ref.controls import settings
from ascend_ref.limits import NOT_BUILT, Limit, unmet
from ascend_ref.models import support
from ascend_ref.parallel import options as parallel
from ascend_ref.speculation import methods

BLOCK_SIZE = 128
FUSIONS = [field.name for field in fields(PassConfig) if "fus" in field.name and field.type is bool]


def set_defaults(config: VllmConfig) -> None:
    parallel.set_defaults(config)
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "ascend_ref.controls.worker.ControlledWorker"
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = BLOCK_SIZE
    if config.scheduler_config.scheduler_cls is None:
        config.scheduler_config.scheduler_cls = settings.policy_scheduler(config)

    graphs = config.compilation_config
    for fusion in FUSIONS:  # vLLM would turn some on, and we could not tell that from a request
        if is_runtime_default(getattr(graphs.pass_config, fusion)):
            setattr(graphs.pass_config, fusion, False)
    if is_runtime_default(graphs.cudagraph_mode) and config.optimization_level > 0:
        pools = config.model_config and config.model_config.runner_type == "pooling"
        graphs.cudagraph_mode = CUDAGraphMode.PIECEWISE if pools else CUDAGraphMode.FULL_DECODE_ONLY
    if is_runtime_default(graphs.mode):
        # vLLM drops a piecewise mode unless it believes that its compiler will do the splitting.
        piecewise = graphs.cudagraph_mode in (
            CUDAGraphMode.PIECEWISE,
            CUDAGraphMode.FULL_AND_PIECEWISE,
        )
        graphs.mode = CompilationMode.VLLM_COMPILE if piecewise else CompilationMode.NONE


CUDA_ONLY = "it selects or tunes a CUDA kernel"
NO_COMPILER = "this backend captures ACL graphs without torch.compile"
ENGINE_LIMITS: list[Limit] = [
    ("cache_config.block_size", [128, 256, 384, 512], "paged attention takes only these"),
    ("cache_config.cache_dtype", ["auto", "float16", "bfloat16"], "a card has no FP8"),
    ("cache_config.prefix_match_unit", [None], NOT_BUILT),
    ("cache_config.kv_sharing_fast_prefill", [False], NOT_BUILT),
    ("cache_config.kv_offloading_size", [None], NOT_BUILT),
    ("cache_config.kv_cache_dtype_skip_layers", [[]], NOT_BUILT),
    ("compilation_config.mode", [CompilationMode.NONE, CompilationMode.VLLM_COMPILE], NO_COMPILER),
    ("compilation_config.backend", ["eager"], NO_COMPILER),
    ("compilation_config.compile_sizes", [None, []], NO_COMPILER),
    ("compilation_config.inductor_passes", [{}], NO_COMPILER),
    ("compilation_config.debug_dump_path", [None], NO_COMPILER),
    *((f"compilation_config.pass_config.{fusion}", [False], NO_COMPILER) for fusion in FUSIONS),
    ("observability_config.jit_monitor_mode", ["warn"], CUDA_ONLY),
    ("observability_config.jit_monitor_verbose", [False], CUDA_ONLY),
    ("model_config.use_fp64_gumbel", [False], "the sampler draws no Gumbel noise"),
]

MUST_BE_OFF: dict[str, object] = {
    "model_config.enable_prompt_embeds": False,
    "model_config.enable_trace_replay": False,
    "model_config.return_sampling_mask": False,
    "model_config.masked_token_ids": None,
    "parallel_config.prefill_context_parallel_size": 1,
    "parallel_config.enable_dbo": False,
    "parallel_config.enable_fault_tolerance": False,
    "offload_config.uva.cpu_offload_gb": 0,
    "offload_config.prefetch.offload_group_size": 0,
    "observability_config.cudagraph_metrics": False,
    "observability_config.enable_layerwise_nvtx_tracing": False,
    "aux_output_config.enable_return_routed_experts": False,
    "kv_transfer_config": None,
    "ec_transfer_config": None,
    "watermark_config": None,
    "diffusion_config": None,
}
ENGINE_LIMITS += [(option, [off], NOT_BUILT) for option, off in MUST_BE_OFF.items()]

HARMLESS = (
    "ir_op_priority",  # honoured
    *("enable_flashinfer_autotune", "enable_cutedsl_warmup", "enable_jit_warmup"),  # vLLM sets
    "sparse_mla_prefill_workspace_factor",  # these four itself
)
ENGINE_LIMITS += [
    (f"{section}.{field.name}", [getattr(default, field.name)], CUDA_ONLY)
    for section, default in (
        ("attention_config", AttentionConfig()),
        ("kernel_config", KernelConfig()),
    )
    for field in fields(default)
    if field.name not in HARMLESS
]


def lora_limits(config: VllmConfig) -> list[Limit]:
    dtype, absent = [config.model_config.dtype], "no supported model has such layers"
    text_only = "adapters are applied only to models that read and generate text"
    return [
        ("compilation_config.cudagraph_specialize_lora", [True], "the base has its own graphs"),
        ("model_config.runner_type", ["generate"], text_only),
        ("model_config.is_multimodal_model", [False], text_only),
        ("model_config.head_dtype", dtype, "adapters are applied in the model's dtype"),
        ("lora_config.lora_dtype", dtype, "adapters are applied in the model's dtype"),
        ("lora_config.fully_sharded_loras", [False], "adapters are not sharded"),
        ("lora_config.split_k_reduction", ["atomic"], CUDA_ONLY),
        ("lora_config.max_expert_lora_rank", [None], "experts take no adapters"),
        ("lora_config.enable_mixed_moe_lora_format", [False], "experts take no adapters"),
        ("lora_config.enable_moe_shared_loras", [False], "experts take no adapters"),
        ("lora_config.default_mm_loras", [None], absent),
        ("lora_config.enable_tower_connector_lora", [False], absent),
        ("lora_config.max_lora_cls_labels", [None], absent),
    ]


def image_limits(config: VllmConfig) -> list[Limit]:
    media = "model_config.multimodal_config"
    both_ways = "this model's image tokens attend in both directions. Pass --language-model-only"
    return [
        ("model_config.is_mm_prefix_lm", [False], both_ways),
        (f"{media}.enable_mm_embeds", [False], "vectors of a wrong shape would end the engine"),
        (f"{media}.mm_encoder_only", [False], NOT_BUILT),
        (f"{media}.video_pruning_rate", [None, 0], NOT_BUILT),
        (f"{media}.mm_encoder_attn_backend", [None], CUDA_ONLY),
        (f"{media}.mm_encoder_attn_dtype", [None], CUDA_ONLY),
        (f"{media}.mm_ipc_gpu_memory_gb", [0], CUDA_ONLY),
        ("compilation_config.compile_mm_encoder", [False], NO_COMPILER),
        ("compilation_config.cudagraph_mm_encoder", [False], "a vision tower runs eagerly"),
        ("observability_config.enable_mm_processor_stats", [False], NOT_BUILT),
    ]


CEILINGS = {"model_config.max_model_len": 262144, "scheduler_config.max_num_seqs": 4096 - 512}


def check_engine(config: VllmConfig, dtypes: Sequence[torch.dtype]) -> None:
    """Refuse to start, naming every problem at once."""
    limits = [*ENGINE_LIMITS, ("model_config.dtype", dtypes, "this device takes only these")]
    limits += reproducible.limits(config) + settings.limits(config)
    limits += lora_limits(config) if config.lora_config else []
    limits += image_limits(config) if config.model_config.supports_multimodal_inputs else []
    if config.model_config.runner_type == "pooling":
        limits += [("speculative_config", [None], "a pooling model generates nothing")]
    problems = unmet(limits, config)
    problems += [
        f"{option} must be at most {most}: a card's attention takes no more"
        for option, most in CEILINGS.items()
        if attrgetter(option)(config) > most
    ]
    if envs.VLLM_COMPUTE_NANS_IN_LOGITS:
        problems.append(f"VLLM_COMPUTE_NANS_IN_LOGITS: {NOT_BUILT}")
    if getattr(config, "model_share_config", None):
        problems.append(f"model_share_config: {NOT_BUILT}")
    problems += support.refusals(config.model_config, config)
    if (drafting := config.speculative_config) and drafting.draft_model_config:
        problems += support.refusals(drafting.draft_model_config, config)
    problems += methods.refusals(config) + parallel.refusals(config)
    if problems:
        raise ValueError("ascend_ref cannot honour this configuration:\n- " + "\n- ".join(problems))
