"""Starting up: the device choice, refusals, and the size of the KV cache."""

import subprocess
import sys

import psutil
import pytest
from vllm import LLM, EngineArgs
from vllm.utils import cpu_resource_utils

from ascend_ref.device.choice import DeviceError, choose
from ascend_ref.device.host import HostDevice
from tools.oracle import check
from tools.tiny import ENGINE, engine, random_prompt, tiny_model, worker


def test_import_is_light():
    code = "import sys, ascend_ref; print(sorted({'torch', 'vllm', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


GONE = """
import gc, weakref
from vllm import LLM
from ascend_ref.worker import Worker
from tools.tiny import ENGINE, tiny_model, worker
try:
    LLM(tiny_model(), **ENGINE | {"kv_cache_memory_bytes": 1 << 17, "enforce_eager": True})
except ValueError:
    pass
else:
    raise SystemExit("a cache too small for one request was accepted")
gc.collect()
gc.unfreeze()  # to see what could not be collected
assert not [each for each in gc.get_objects() if issubclass(type(each), Worker)]
llm = LLM(tiny_model(), **ENGINE)
held = weakref.ref(worker(llm).attention[0].keys), weakref.ref(llm.apply_model(lambda m: m)[0])
del llm
gc.collect(), gc.collect()
assert [each() is None for each in held] == [True, True]
"""


def test_an_engine_that_failed_or_was_deleted_keeps_no_memory():
    """In a process of its own, since a shutdown ends the process groups of every engine."""
    subprocess.run([sys.executable, "-c", GONE], check=True)


@pytest.mark.parametrize(
    ("wanted", "files", "name"),
    [
        ("auto", [], "host"),
        ("", ["nvidia0"], None),
        ("auto", ["kfd"], None),
        (" Host ", ["nvidia0", "davinci0"], "host"),
        ("emulator", [], "emulator"),
    ],
)
def test_choice(wanted, files, name, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_REF_DEVICE", wanted)
    for file in files:
        (tmp_path / file).touch()
    assert choose(tmp_path).name == name


@pytest.mark.parametrize(
    ("wanted", "files", "remedy"),
    [("auto", ["davinci3"], r"\[npu\]"), ("npu", [], "--device"), ("gpu", [], "not one of")],
)
def test_an_unusable_card_is_an_error(wanted, files, remedy, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_REF_DEVICE", wanted)
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(DeviceError, match=remedy):
        choose(tmp_path)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"block_size": 16}, "block_size"),
        ({"attention_config": {"use_trtllm_attention": True}}, "use_trtllm_attention"),
        ({"moe_backend": "triton"}, "moe_backend"),
        ({"compilation_config": {"pass_config": {"fuse_norm_quant": True}}}, "fuse_norm_quant"),
        ({"enable_batch_sharded_sampling": True}, "enable_batch_sharded_sampling"),
        ({"kv_cache_dtype": "fp8"}, "cache_dtype"),
        ({"max_num_seqs": 4000, "max_num_batched_tokens": 4000}, "at most 3584"),
        ({"cpu_offload_gb": 1}, "cpu_offload_gb"),
        ({"enable_prompt_embeds": True}, "enable_prompt_embeds"),
        ({"compilation_config": {"backend": "inductor"}}, "torch.compile"),
        ({"additional_config": {"torchair_graph_config": {}}}, "additional_config"),
    ],
)
def test_options_are_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(model=tiny_model(), **options).create_engine_config()


def test_a_head_size_that_a_card_lacks_is_refused():
    with pytest.raises(ValueError, match="head size 32"):
        LLM(tiny_model(head_dim=32), **ENGINE)


def test_a_cache_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
        LLM(tiny_model(), **ENGINE | {"kv_cache_memory_bytes": 1 << 46})


def cache_bytes(llm):
    return sum(2 * layer.keys.nbytes for layer in worker(llm).attention)


def test_the_default_cache_is_modest_and_a_share_is_honoured():
    default = engine(kv_cache_memory_bytes=None, enforce_eager=True, block_size=256)
    assert 0 < cache_bytes(default) <= 2 << 30
    check(default, [random_prompt(300)])

    total = psutil.virtual_memory().total
    total = min(total, cpu_resource_utils.get_cgroup_memory_limit() or total)
    share = (psutil.Process().memory_info().rss + (512 << 20)) / total
    shared = engine(kv_cache_memory_bytes=None, enforce_eager=True, gpu_memory_utilization=share)
    assert cache_bytes(shared) == pytest.approx(512 << 20, abs=128 << 20)


def test_a_containers_limit_is_respected(monkeypatch):
    limit = psutil.Process().memory_info().rss + (1 << 30)
    monkeypatch.setattr(cpu_resource_utils, "get_cgroup_memory_limit", lambda: limit)
    assert HostDevice("host").spare_bytes(1.0) == pytest.approx(1 << 30, rel=0.05)
