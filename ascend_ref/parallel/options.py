# Exported from notebooks/scaling/05_machines.md; last synced as b8c27cafd57d.
"""Our defaults for vLLM's parallel options, and the refusal of those that we would ignore."""

import os
from typing import Any, cast

from vllm import envs
from vllm.config import VllmConfig

from ascend_ref.device.choice import VARIABLE
from ascend_ref.limits import Limit, unmet


def set_defaults(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if not config.scheduler_config.async_scheduling:  # where vLLM's default is the other way
        parallel.disable_nccl_for_dp_synchronization = True
    if parallel.use_ray and VARIABLE in os.environ:
        runtime = dict(parallel.ray_runtime_env or {})
        runtime["env_vars"] = {VARIABLE: os.environ[VARIABLE], **runtime.get("env_vars", {})}
        parallel.ray_runtime_env = cast(Any, runtime)


WHOLE_SEQUENCES = "a sequence is never split between ranks"
WHOLE_STEPS = "a step is never split to overlap its collectives"
ONE_DISPATCH = "experts get their tokens by an all-gather"
LIMITS: list[Limit] = [  # within `parallel_config`
    ("decode_context_parallel_size", [1], WHOLE_SEQUENCES),
    ("dcp_comm_backend", ["ag_rs"], WHOLE_SEQUENCES),
    ("dcp_q_replicate", [False], WHOLE_SEQUENCES),
    ("dcp_kv_cache_interleave_size", [1], WHOLE_SEQUENCES),
    ("cp_kv_cache_interleave_size", [1], WHOLE_SEQUENCES),
    ("enable_hc_sp", [False], WHOLE_SEQUENCES),
    ("ubatch_size", [0, 1], WHOLE_STEPS),
    ("dbo_decode_token_threshold", [32], WHOLE_STEPS),
    ("dbo_prefill_token_threshold", [512], WHOLE_STEPS),
    ("all2all_backend", ["allgather_reducescatter"], ONE_DISPATCH),
    ("all2all_timeout_seconds", [None], ONE_DISPATCH),
    ("mori_ep_v2", [None], ONE_DISPATCH),
    ("expert_placement_strategy", ["linear"], "vLLM keeps round_robin for its CUDA dispatchers"),
    ("enable_batch_sharded_sampling", [False, None], "every rank samples the whole batch"),
    ("disable_nccl_for_dp_synchronization", [True], "replicas agree on a step between their CPUs"),
    ("max_parallel_loading_workers", [None], "vLLM's executors ignore it"),
    ("ray_workers_use_nsight", [False], "Nsight profiles CUDA"),
]


def refusals(config: VllmConfig) -> list[str]:
    parallel, drafting = config.parallel_config, config.speculative_config
    known = [limit for limit in LIMITS if hasattr(parallel, limit[0])]  # an older vLLM has fewer
    problems = [f"parallel_config.{problem}" for problem in unmet(known, parallel)]
    pipeline = parallel.pipeline_parallel_size > 1
    drafter = drafting and drafting.draft_model_config
    drafts_by_experts = drafter and drafter is not config.model_config and drafter.is_moe
    pairs = {
        "speculative_config with pipeline_parallel_size: each stage would wait for the last one "
        "after every step": pipeline and drafting,
        "pipeline_parallel_size with tensor, data and expert parallelism all at once: stages "
        "pass whole sequences to each other": pipeline and parallel.use_sequence_parallel_moe,
        "a drafter that has experts, with data_parallel_size: replicas draft different numbers "
        "of tokens": drafts_by_experts and parallel.data_parallel_size > 1,
        "VLLM_DISTRIBUTED_USE_SPLIT_GROUP: it needs NCCL": envs.VLLM_DISTRIBUTED_USE_SPLIT_GROUP,
    }
    return problems + [pair for pair, used in pairs.items() if used]
