# Exported from notebooks/features/03_lora_serving.md; last synced as de927158dd70.
"""vLLM's schedulers, taught to hear from the worker that an adapter failed or changed."""

from dataclasses import dataclass, field

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput


@dataclass
class AdapterNews(ModelRunnerOutput):
    refused: dict[str, str] = field(default_factory=dict)  # the reason, by request
    spoiled_blocks: set[int] = field(default_factory=set)  # written without their adapter
    cache_is_stale: bool = False


class AdapterScheduler(Scheduler):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        news = model_runner_output
        if not isinstance(news, AdapterNews):
            return super().update_from_output(scheduler_output, news)

        for request_id, reason in news.refused.items():
            news.sampled_token_ids[news.req_ids.index(request_id)] = []
            news.prompt_logprobs_dict.pop(request_id, None)
            self.grammar_compile_error_reqs[request_id] = RequestError("validation_error", reason)
        self.kv_cache_manager.evict_blocks(news.spoiled_blocks)
        if news.cache_is_stale and self.cache_config.enable_prefix_caching:
            try:
                self.reset_prefix_cache(reset_running_requests=True)
            except RuntimeError:  # a session that waits for more input is holding its blocks
                self.kv_cache_manager.evict_blocks(set(range(1, self.kv_cache_config.num_blocks)))

        outputs = super().update_from_output(scheduler_output, news)
        for client in outputs.values():
            for output in client.outputs:  # the server raises the error, but `LLM` would drop it
                output.stop_reason = news.refused.get(output.request_id, output.stop_reason)
        return outputs


class AsyncAdapterScheduler(AdapterScheduler, AsyncScheduler):
    """The same, for asynchronous scheduling."""
