# Exported from notebooks/features/04_speculation.md; last synced as 01317057efdb.
"""Between two steps: judge the last guesses, make new ones, and tell the scheduler."""

from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from ascend_ref.requests import Request, Share
from ascend_ref.runner.runner import Runner
from ascend_ref.runner.step import Step
from ascend_ref.speculation.backoff import Record, best_length, draft_price
from ascend_ref.speculation.drafter import Drafter


class Speculator:
    def __init__(self, config: VllmConfig, runner: Runner, drafter: Drafter) -> None:
        assert config.speculative_config is not None
        self.config, self.options = config, config.speculative_config
        self.runner, self.drafter = runner, drafter
        self.records: WeakKeyDictionary[Request, Record] = WeakKeyDictionary()
        self.shares: list[Share] = []  # of the last step
        self.most = 0  # drafts that the scheduler will take for one request

    def follow(self, schedule: SchedulerOutput) -> None:
        """Call before the runner forgets the finished requests."""
        self.most = schedule.num_spec_tokens_to_schedule
        for request_id in sorted(schedule.finished_req_ids):
            if request := self.runner.requests.get(request_id):
                self.drafter.retire(request)

    def drafts(self) -> DraftTokenIds:
        """The drafts being verified if a step is half done, and otherwise the next step's."""
        if launched := self.runner.launched:
            shares = launched.step.shares
            drafts = [s.request.tokens[s.end - s.rows + 1 : s.end].tolist() for s in shares]
        else:
            shares = self.shares
            drafts = [list(share.request.drafts) for share in shares]
        return DraftTokenIds([share.request.id for share in shares], drafts)

    def room(self, request: Request) -> int:
        """The most drafts that could all be used."""
        limit = self.config.model_config.max_model_len
        limit = min(limit, self.options.max_model_len or limit)
        limit = min(limit, request.prompt_length + (request.params.max_tokens or limit))
        return min(self.most, limit - len(request.tokens) - 1)

    def propose(self, step: Step) -> None:
        """Wait for the step, and leave each of its requests with drafts for the next."""
        self.shares, gains = step.shares, step.get_output().sampled_token_ids
        price = draft_price(self.runner.device.row_cost, len(gains), self.drafter.cost)
        fixed = self.options.uses_dynamic_speculative_decoding()
        lengths, wanted = {}, {}
        for (request, *_), gained in zip(step.shares, gains, strict=True):
            if gained:
                record = self.records.setdefault(request, Record(self.drafter.prior))
                record.judge(gained)
                room = self.room(request)
                lengths[request] = room if fixed else best_length(record.acceptance, price, room)
                # One more than we submit is judged for nothing, by the step's last sample.
                if (count := min(lengths[request] + (not self.drafter.cost), room)) > 0:
                    wanted[request] = count

        guesses = self.drafter.propose(step.shares, wanted)
        for request, length in lengths.items():
            guess = self.records[request].guess = guesses.get(request, [])
            request.drafts = guess[:length]
