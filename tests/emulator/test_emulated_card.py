"""What code sees on the emulated card. Each test runs in the emulator's process (conftest.py)."""

import contextlib
import inspect
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from ascend_ref import emulator, ops
from ascend_ref.emulator import EmulatorError

pytestmark = pytest.mark.usefixtures("emulator_process")


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def to_cpu(value):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, value)


@contextlib.contextmanager
def capture(pool=None):
    graph = torch.npu.NPUGraph()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin(pool=pool)
        try:
            yield graph
        finally:
            graph.capture_end()


# x is float32 [4, 8] and i is [2, 0, 1, 1], both on the device under test.
FORMULAS = """
x * 2, i * 2.5, i // 2, 2 - x, 2**x, x.bfloat16().sum() * 2, i[:, None] & i
x.t().contiguous(), x.t().reshape(-1), x.half(), x[:, 1].cpu(), x.t().to("cpu", torch.half)
x[:, 1].add_(1), x.t().mul_(2), x[:, ::2].copy_(torch.ones(4, 4, dtype=torch.int32)), x
x[i], x[x > 0], x.nonzero(), torch.where(x > 0), i.unique(return_counts=True), i.bincount()
x.repeat_interleave(i, 0), x.repeat_interleave(i, 0, output_size=4), F.one_hot(i), F.one_hot(i, 5)
x.index_put_((i > 0,), x[:3].clone()).clone(), x.index_put_((x > 0,), torch.tensor(1.0))
x.index_add_(0, i, x.clone()), x.gather(1, i[:, None]), x.scatter(1, i[:, None], 1.0)
x.topk(3), x.sort(), x.argmax(-1), x.log_softmax(-1), x.cumsum(-1), x.tolist(), x[0, 0].item()
x @ x.t(), F.linear(x, x, x[0, :4]), F.linear(x[None], x), F.embedding(i, x), F.layer_norm(x, [8])
F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], is_causal=True)
x.new_ones(600_001)[1:].zero_().sum(), x.new_zeros(3), x[:0].sum(), torch.arange(5, device=x.device)
""".strip().splitlines()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("formula", FORMULAS)
def test_torch_operators_agree_with_the_cpu(formula, inference):
    def run(device):
        x, i = randn(4, 8).to(device), torch.tensor([2, 0, 1, 1], device=device)
        return to_cpu(eval(formula, {"x": x, "i": i, "torch": torch, "F": F}))

    with torch.inference_mode(inference):
        assert_close(run("npu"), run("cpu"))


def test_repr_and_other_threads_see_the_numbers():
    x, seen = torch.tensor([1.5, 2.0], device="npu"), []
    thread = threading.Thread(target=lambda: seen.append(repr(x * 2)))
    thread.start()
    thread.join()
    assert seen == ["tensor([3., 4.], device='npu:0')"]


def test_random_numbers_follow_the_npu_generator():
    generator = torch.Generator("npu").manual_seed(1)
    draw = partial(torch.rand, 4000, device="npu", generator=generator)
    on_cpu = torch.get_rng_state()
    first, second = draw(), draw()
    generator.manual_seed(1)
    assert torch.equal(draw(), first) and not torch.equal(first, second)
    assert abs(first.mean().item() - 0.5) < 0.02
    assert torch.equal(torch.get_rng_state(), on_cpu)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_linear_on_an_nz_weight(rows):
    import torch_npu

    torch.npu.config.allow_internal_format = True
    x, weight = randn(rows, 72, dtype=torch.bfloat16), randn(40, 72, dtype=torch.bfloat16, seed=1)
    with torch.inference_mode():
        cast = torch_npu.npu_format_cast(weight.npu(), 29)
        assert torch_npu.get_npu_format(cast) == 29
        assert torch.equal(cast.cpu(), weight)
        assert_close(F.linear(x.npu(), cast).cpu(), (x.float() @ weight.float().t()).bfloat16())


def test_huawei_operator_gets_its_numbers_and_its_contract():
    x, gamma = randn(3, 32), randn(32, seed=1)
    result, _ = torch.ops.npu.npu_rms_norm(x.npu(), gamma.npu())
    assert_close(result.cpu(), F.rms_norm(x, [32], gamma, 1e-6))
    with pytest.raises(ops.ContractError):
        torch.ops.npu.npu_rms_norm(x.npu(), gamma[:16].npu())


def test_what_a_card_would_not_do_fails_by_name():
    x, i = randn(4, 4).npu(), torch.arange(4, device="npu")
    with pytest.raises(EmulatorError, match="npu_fast_gelu"):
        torch.ops.npu.npu_fast_gelu(x)
    with pytest.raises(RuntimeError, match=r"linalg_inv.*CPU"):
        torch.linalg.inv(x)
    with pytest.raises(EmulatorError, match="rshift"):  # it does not broadcast its left side
        i[:, None] >> i


@pytest.mark.parametrize("name", sorted(name for name in ops.OPERATORS if "npu_" in name))
def test_signature_is_the_wheels(name):
    def plain(default):
        return list(default) if isinstance(default, tuple) else default

    empty = inspect.Parameter.empty
    packet, _, variant = name.partition(".")
    overload = getattr(getattr(torch.ops.npu, packet), variant or "default")
    declared = [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else empty)
        for a in overload._schema.arguments
    ]
    ours = [
        (p.name, p.kind == p.KEYWORD_ONLY, plain(p.default))
        for p in inspect.signature(ops.OPERATORS[name].contract).parameters.values()
    ]
    assert ours == declared, f"{name}: ours is {ours}, torch_npu's is {declared}"


def test_counts_in_order():
    staged = torch.ones(4).pin_memory()
    with emulator.count() as counts:
        x = staged.to("npu", non_blocking=True)
        (x + x).cpu()
    assert [event.kind for event in counts.events] == ["upload", "launch", "wait", "download"]
    assert counts.by_name == {"aclnnAdd": 1} and counts.by_operator == {"add": 1}


def test_computing_can_be_switched_off():
    x = torch.ones(4, device="npu")
    with emulator.computing(False), emulator.count() as counts:
        assert x.add_(1).tolist() == [0] * 4
    assert counts.launches == 1
    assert x.add_(2).tolist() == [3] * 4


def test_memory_statistics():
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    (free, total), before = torch.npu.mem_get_info(), torch.npu.memory_allocated()
    x = torch.zeros(64 << 20, dtype=torch.uint8, device="npu")
    assert torch.npu.mem_get_info()[0] <= free - x.nbytes
    del x
    torch.npu.empty_cache()
    assert torch.npu.mem_get_info()[0] == free
    assert torch.npu.max_memory_allocated() >= before + (64 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total + 1, dtype=torch.uint8, device="npu")


@pytest.mark.parametrize("wait", ["event", "query", "stream", "device", "follower"])
def test_a_download_is_poison_until_it_is_waited_for(wait):
    early, event, other = torch.npu.Event(), torch.npu.Event(), torch.npu.Stream()
    early.record()
    landed = torch.arange(3.0, device="npu").to("cpu", non_blocking=True)
    event.record()
    early.synchronize()
    other.synchronize()
    assert landed.isnan().all()
    other.wait_event(event)
    {
        "event": event.synchronize,
        "query": event.query,
        "stream": torch.npu.current_stream().synchronize,
        "device": torch.npu.synchronize,
        "follower": other.synchronize,
    }[wait]()
    assert landed.tolist() == [0, 1, 2]


def test_rewriting_a_source_in_flight_is_caught():
    staged, x = torch.ones(8).pin_memory(), torch.empty(4, device="npu")
    x.copy_(staged[:4], non_blocking=True)
    staged[4:] = 2  # not part of the copy
    torch.npu.synchronize()
    x.copy_(staged[:4], non_blocking=True)
    staged.numpy()[0] = 2
    with pytest.raises(RuntimeError, match="rewritten while"):
        torch.npu.current_stream().synchronize()


def test_capture_runs_nothing_and_replay_reads_the_inputs_anew():
    x, total = torch.ones(3, device="npu"), torch.zeros(3, device="npu")
    with torch.inference_mode(), emulator.count() as counts:
        pool = torch.npu.graph_pool_handle()
        with capture(pool) as first:
            middle = x * 2 + 1
        with capture(pool) as second:
            total += middle
            noise = torch.rand(3, device="npu")
    assert counts.launches == 0 and total.tolist() == [0] * 3
    noises = []
    for value in (1, 10):
        x.fill_(value)
        first.replay()
        second.replay()
        noises.append(noise.tolist())
    assert total.tolist() == [3 + 21] * 3 and noises[0] != noises[1]


@pytest.mark.parametrize(
    "formula", ["x.sum().item()", "x.cpu()", "x[x > 0]", "torch.ones(3).npu()"]
)
def test_the_host_cannot_wait_during_capture(formula):
    x = torch.ones(3, device="npu")
    with capture(), pytest.raises(RuntimeError, match=r"(?i)during graph capture"):
        eval(formula, {"x": x, "torch": torch})


def test_replay_over_freed_memory():
    x = torch.ones(3, device="npu")
    with capture() as graph:
        y = x[1:] + 1
    graph.replay()
    assert y.tolist() == [2, 2]
    address = x.data_ptr()
    del x
    squatter = torch.ones(3, device="npu")
    assert squatter.data_ptr() == address
    with pytest.raises(EmulatorError, match=r"add.*freed"):
        graph.replay()


def test_streams_run_out():
    graphs = []
    with emulator.computing(False), pytest.raises(RuntimeError, match="2,048 streams"):
        while len(graphs) < 2049:
            with capture() as graph:
                graphs.append(graph)
    assert len(graphs) > 1900
    graphs.clear()
    with capture():
        pass


class Attention:
    """Two requests over a paged cache, with the answer from torch's own attention."""

    def __init__(self):
        self.query = randn(4, 4, 64, dtype=torch.bfloat16)
        self.key, self.value = (randn(2, 128, 128, dtype=torch.bfloat16, seed=s) for s in (1, 2))
        self.args = self.query.npu(), self.key.npu(), self.value.npu()
        self.options = {
            "atten_mask": torch.ones(2048, 2048, dtype=torch.int8).triu(1).npu(),
            "block_table": torch.tensor([[0], [1]], dtype=torch.int32).npu(),
            "input_layout": "TND",
            "block_size": 128,
            "num_heads": 4,
            "num_key_value_heads": 2,
            "scale": 0.125,
            "sparse_mode": 3,
        }

    @staticmethod
    def lengths(ends, lengths):
        return {"actual_seq_lengths": ends, "actual_seq_lengths_kv": lengths}

    def check(self, output, ends, lengths):
        for block, (start, end, n) in enumerate(zip([0, *ends], ends, lengths, strict=False)):
            key, value = (cache[block, :n].view(n, 2, 64) for cache in (self.key, self.value))
            heads_first = (t.float().transpose(0, 1) for t in (self.query[start:end], key, value))
            visible = torch.ones(end - start, n, dtype=torch.bool).tril(n - (end - start))
            expected = F.scaled_dot_product_attention(*heads_first, visible, enable_gqa=True)
            actual = output[start:end].cpu().float()
            assert_close(actual, expected.transpose(0, 1), atol=0.02, rtol=0.02)

    def capture_by_hand(self):
        self.attend = torch.ops.npu.npu_fused_infer_attention_score.out
        first = self.lengths([2, 4], [2, 2])
        workspace = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace(
            *self.args, **self.options, **first
        )
        self.output, self.event = torch.empty_like(self.args[0]), torch.npu.ExternalEvent()
        self.options.update(workspace=workspace, out=[self.output, self.output.new_empty(1)])
        self.side = torch.npu.Stream()
        with capture() as self.graph:
            stream = torch.npu.current_stream()
            self.event.wait(stream)
            self.event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            self.attend(*self.args, **self.options, **first)
            self.handle = torch.npu.graph_task_group_end(stream)
        return self

    def update(self, ends, lengths):
        with torch.npu.stream(self.side):
            torch.npu.graph_task_update_begin(self.side, self.handle)
            self.attend(*self.args, **self.options, **self.lengths(ends, lengths))
            torch.npu.graph_task_update_end(self.side)
            self.event.record(self.side)


@torch.inference_mode()
def test_attention_update_by_hand_before_or_after_the_replay():
    attention = Attention().capture_by_hand()
    with emulator.count() as counts:
        attention.update([1, 4], [9, 100])
        attention.graph.replay()
    assert (counts.updates, counts.replays, counts.launches) == (1, 1, 0)
    attention.check(attention.output, [1, 4], [9, 100])
    attention.graph.replay()
    doubled = attention.output * 2  # queued behind the waiting graph
    attention.update([3, 4], [50, 7])
    attention.check(doubled / 2, [3, 4], [50, 7])


def test_a_graph_captured_without_computing_can_only_be_counted():
    with emulator.computing(False):
        attention = Attention().capture_by_hand()
        with emulator.count() as counts:
            attention.update([2, 4], [5, 5])
            attention.graph.replay()
    assert (counts.updates, counts.replays, counts.launches) == (1, 1, 0)
    with pytest.raises(EmulatorError, match="not computing"):
        attention.graph.replay()


def test_a_replay_without_its_update_would_hang():
    attention = Attention().capture_by_hand()
    attention.update([2, 4], [5, 5])
    attention.graph.replay()
    attention.graph.replay()
    with pytest.raises(RuntimeError, match="would hang"):
        torch.npu.current_stream().synchronize()


def test_an_update_must_follow_the_previous_replay():
    attention = Attention().capture_by_hand()
    attention.update([2, 4], [5, 5])
    attention.graph.replay()
    with pytest.raises(EmulatorError, match="previous replay"):
        attention.update([2, 4], [6, 6])
    attention.side.wait_stream(torch.npu.current_stream())
    attention.update([2, 4], [6, 6])
    attention.graph.replay()
    attention.check(attention.output, [2, 4], [6, 6])


def test_automatic_attention_update():
    attention, graph = Attention(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        output, _ = torch.ops.npu.npu_fused_infer_attention_score(
            *attention.args, **attention.options, **attention.lengths([2, 4], [2, 2])
        )
    for lengths in ([9, 100], [10, 101]):
        graph.update([attention.lengths([1, 4], lengths)])
        graph.replay()
        attention.check(output, [1, 4], lengths)


def test_an_hccl_group_of_one_rank():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
    try:
        assert torch.distributed.get_backend(torch.distributed.new_group([0])) == "hccl"
    finally:
        torch.distributed.destroy_process_group()
