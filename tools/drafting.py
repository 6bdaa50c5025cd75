"""For tests and chapters on speculation: watch an engine's drafts and their fate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from vllm import LLM

from tools.tiny import worker


class Counts:
    """A stat logger. `LLM.get_metrics` would not do: it sees only a process's newest engine."""

    def __init__(self, positions: int) -> None:
        self.drafted = self.accepted = self.preempted = 0
        self.by_position = np.zeros(positions, int)  # drafts accepted
        self.drafted_by_position = np.zeros(positions, int)

    def record(self, scheduler_stats: Any, *others: Any, **named: Any) -> None:
        self.preempted += scheduler_stats.num_preempted_reqs
        if step := scheduler_stats.spec_decoding_stats:
            self.drafted += step.num_draft_tokens
            self.accepted += step.num_accepted_tokens
            self.by_position += step.num_accepted_tokens_per_pos
            self.drafted_by_position += step.num_draft_tokens_per_pos

    def log(self) -> None:
        """Nothing is printed."""


@contextmanager
def acceptance(llm: LLM) -> Iterator[Counts]:
    """Count what happens within the block. The engine needs `disable_log_stats=False`."""
    core: Any = llm.llm_engine
    counts = Counts(core.vllm_config.num_speculative_tokens)
    core.logger_manager.stat_loggers.append(counts)
    try:
        yield counts
    finally:
        core.logger_manager.stat_loggers.remove(counts)


@contextmanager
def proposals(llm: LLM) -> Iterator[list[tuple[list[int], list[int]]]]:
    """Every guess that the drafter makes within the block, after the tokens that it follows."""
    drafter, made = worker(llm).drafter, []
    propose = drafter.propose

    def watched(shares: Any, wanted: Any) -> Any:
        guesses = propose(shares, wanted)
        made.extend([(request.tokens.tolist(), guess) for request, guess in guesses.items()])
        return guesses

    drafter.propose = watched
    try:
        yield made
    finally:
        del drafter.propose
