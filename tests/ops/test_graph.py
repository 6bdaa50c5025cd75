"""A replayed graph against the same code run eagerly, and the rules of capture."""

from contextlib import contextmanager

import pytest
import torch

from ascend_ref import ops
from ascend_ref.host.graph import CaptureError, HostGraph, Pool
from tests.ops.support import MASK, normal


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


@contextmanager
def capture(pool=None):
    graph = HostGraph()
    graph.capture_begin(pool)
    try:
        yield graph
    finally:
        graph.capture_end()


class Model:
    """Qwen3's layer, with a LoRA update, repeated on one set of weights."""

    def __init__(self, layers=2):
        def weight(*shape):
            return normal(shape, torch.bfloat16, shape[-1] ** -0.5)

        shapes = {"table": (99, 96), "qkv": (512, 96), "o": (96, 256), "up": (192, 96)}
        self.packed = {name: ops.npu_format_cast(weight(*s), ops.NZ) for name, s in shapes.items()}
        self.gamma, self.head_gamma, self.angles = weight(96), weight(64), weight(64, 64)
        self.lora, self.scales = (weight(8, 96), weight(256, 8)), weight(3, 1)
        self.caches = torch.randn(layers, 2, 8, 16, 2, 64).bfloat16()
        self.table = torch.arange(8).int().view(2, 4)
        self.tokens, self.sources = torch.zeros(9).int(), torch.tensor([4, 0, 7]).int()
        self.slots, self.out = torch.tensor([0, 1, 64]), torch.zeros(3).int()

    def __call__(self, totals, lengths):
        x = ops.embedding(self.tokens.index_select(0, self.sources), self.packed["table"])
        residual = x.clone()
        for keys, values in self.caches:
            x, _, residual = ops.npu_add_rms_norm(x, residual, self.gamma)
            q, k, v = ops.linear(x, self.packed["qkv"]).split([256, 128, 128], -1)
            q += ops.linear(ops.linear(x, self.lora[0]) * self.scales, self.lora[1]) * 0.5
            q = ops.npu_rms_norm(q.view(3, 4, 64), self.head_gamma)[0].reshape(3, 256)
            q, k = ops.npu_mrope(self.slots.to(torch.int32)[:1].expand(3), q, k, self.angles, 64)
            k, v = k.view(3, 2, 64), v.contiguous().view(3, 2, 64)
            ops.npu_scatter_pa_kv_cache(k, v, keys, values, self.slots, cache_mode="Norm")
            x, _ = ops.npu_fused_infer_attention_score(
                q.view(3, 4, 64), keys.flatten(2), values.flatten(2), block_table=self.table,
                actual_seq_lengths=totals, actual_seq_lengths_kv=lengths, input_layout="TND",
                num_heads=4, num_key_value_heads=2, block_size=16, sparse_mode=3, atten_mask=MASK,
            )  # fmt: skip
            x = ops.linear(x.flatten(1), self.packed["o"])
            x = x + ops.npu_swiglu(ops.linear(x, self.packed["up"]))
        logits = ops.linear(x, self.packed["table"]).float()
        self.out.copy_(ops.argmax(logits))
        return logits


def test_a_whole_step_is_one_call_and_equals_eager():
    model = Model()
    before = model.caches.clone()
    with capture() as graph:
        logits = model([2, 3], [2, 1])
    assert torch.equal(model.caches, before), "capture computes nothing"
    assert len(graph.steps) == 1
    for totals, lengths in (([2, 3], [40, 64]), ([0, 3], [0, 17]), ([1, 3], [1, 2])):
        model.tokens.random_(99)
        graph.update(actual_seq_lengths=totals, actual_seq_lengths_kv=lengths)
        with ops.count_calls() as calls:
            graph.replay()
        assert not calls
        assert torch.equal(model.out, logits.argmax(1))
        assert torch.equal(logits, model(totals, lengths))


def test_replay_stays_in_bounds_whatever_the_indices_have_become():
    model = Model()
    with capture() as graph:
        model([2, 3], [20, 10])
    before = model.caches.clone()
    for wild in (-(2**30), 2**30):
        for indices in (model.tokens, model.sources, model.slots, model.table):
            indices.fill_(wild)
        graph.replay()
    assert torch.equal(model.caches, before)


@pytest.mark.parametrize(
    "lengths",
    [
        {"actual_seq_lengths": [3]},
        {"actual_seq_lengths": [2, 4]},
        {"actual_seq_lengths": [4, 3]},
        {"actual_seq_lengths_kv": [1, 65]},
        {"actual_seq_lengths_kv": [-1, 5]},
    ],
    ids=str,
)
def test_an_update_is_checked(lengths):
    model = Model()
    with capture() as graph:
        model([2, 3], [2, 1])
    with pytest.raises(ValueError, match="lengths"):
        graph.update(**lengths)


def test_memory_does_not_grow_with_layers_or_graphs():
    sizes = []
    for layers, graphs in ((3, 1), (12, 3)):
        pool, model = Pool(), Model(layers)
        for _ in range(graphs):
            with capture(pool):
                model([2, 3], [2, 1])
        sizes.append(pool.nbytes)
    assert sizes[1] < 1.5 * sizes[0]


def test_tensors_live_across_pieces_and_outlive_their_makers():
    pool, x, gap = Pool(), torch.zeros(4, 40), torch.zeros(4, 40)
    with capture(pool) as first:
        kept = (x * 2.0 + torch.tensor([1.0]))[1:]
        handed = kept.tanh()
    with capture(pool) as second:
        result = (gap[1:] * 3.0).exp() + kept
    x.normal_()
    first.replay()
    gap[1:] = handed
    second.replay()
    torch.testing.assert_close(result, (3 * (2 * x[1:] + 1).tanh()).exp() + 2 * x[1:] + 1)


@torch.library.custom_op("vllm::kernels_test_double", mutates_args=["out"])
def double(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x + x)


def test_vllm_operators_are_looked_inside():
    x, out = torch.zeros(5), torch.zeros(5)
    with capture() as graph:
        torch.ops.vllm.kernels_test_double(x, out)
    x.fill_(2)
    graph.replay()
    assert graph.launches == 2
    assert out.tolist() == [4] * 5


OTHERS = {
    "several results": lambda x: torch.cat(x.max(1)),
    "factories": lambda x: (
        torch.zeros(6, 8).add_(x, alpha=3) + torch.arange(8) + torch.ones_like(x)
    ),
    "writes": lambda x: x.clone().index_fill_(0, torch.tensor([1]), 5).masked_fill_(x > 0, 1),
    "out": lambda x: torch.mul(x, x, out=torch.empty(6, 8)),
    "strides": lambda x: (x.T * 2).contiguous() + x.T + x.view(2, 3, 2, 4).mT.reshape(8, 6),
    "four dimensions": lambda x: x.view(2, 3, 2, 4).permute(3, 1, 2, 0).contiguous(),
    "casts": lambda x: x.T.bfloat16().half() + (x.T * 9).long().int(),
    "scalars": lambda x: (1 + x[0, 0] * x - 2) * x[:, :1],
    "nothing": lambda x: x[:0].clone() + x[:, :0].sum(),
    "layers": lambda x: torch.nn.functional.layer_norm(x @ x.T, (6,)),
    "rows": lambda x: x.view(6, 2, 4).index_select(0, torch.tensor([5, 5, 0])),
}


@pytest.mark.parametrize("function", OTHERS.values(), ids=OTHERS)
def test_torch_operations(function):
    x = torch.zeros(6, 8)
    with capture() as graph:
        result = function(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, function(x))


READS = [int, bool, torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.nonzero]


@pytest.mark.parametrize("read", READS, ids=lambda read: read.__name__)
def test_reading_during_capture_raises(read):
    x = torch.ones(1)
    with capture(), pytest.raises(CaptureError, match="during capture"):
        read(x + 1)


def test_capture_comes_once_and_before_replay():
    with pytest.raises(CaptureError):
        HostGraph().replay()
    with capture() as graph, pytest.raises(CaptureError):
        HostGraph().capture_begin()
    with pytest.raises(CaptureError):
        graph.capture_begin()
