"""torch_npu's own HCCL process group, between two emulated cards."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import faulthandler, multiprocessing, os, sys, torch
from ascend_ref import emulator
emulator.start()
dist = torch.distributed

def main(rank):
    faulthandler.dump_traceback_later(300, exit=True)
    assert torch.npu.device_count() == 3
    torch.npu.set_device(rank + 1)
    dist.init_process_group("hccl", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64):
        x = torch.tensor([1, 2, 3, 4]).mul(10**rank).to("npu", dtype)
        assert x.device.index == rank + 1
        everything, half = x.new_empty(8), x.new_empty(2)
        dist.all_gather_single(everything, x)
        dist.reduce_scatter_single(half, x)
        dist.all_reduce(x, dist.ReduceOp.MAX)
        assert everything.tolist() == [1, 2, 3, 4, 10, 20, 30, 40]
        assert half.tolist() == [[11, 22], [33, 44]][rank] and x.tolist() == [10, 20, 30, 40]
    dist.broadcast(half, 1)
    dist.recv(everything[2:4], 0) if rank else dist.send(x[:2], 1)
    assert half.tolist() == [33, 44] and everything[2:4].tolist() == [[3, 4], [10, 20]][rank]

    graph, x = torch.npu.NPUGraph(), torch.zeros(2, device="npu")
    with emulator.count() as counts, torch.npu.graph(graph):
        dist.all_reduce(y := x + 1)
    for step in range(2):
        x.fill_(step + rank)
        graph.replay()
        assert y.tolist() == [2 * step + 3] * 2
    assert "HcclAllReduce" not in counts.by_name
    try:
        dist.all_to_all_single(torch.empty_like(x), x)
    except RuntimeError as error:
        named = "The emulator has no HcclAlltoAll" in str(error)
        os.write(1, f"{named}{os.linesep}".encode())  # one write, since both ranks speak at once
    dist.destroy_process_group()

ranks = [multiprocessing.get_context("fork").Process(target=main, args=[r]) for r in range(2)]
for process in ranks: process.start()
for process in ranks: process.join()
for visible in ("", "1,0", "6,7,8", "3", "0,1,2,3,4,5,6,7"):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = visible
    child = multiprocessing.get_context("fork").Process(
        target=lambda: print(torch.npu.device_count(), flush=True)
    )
    child.start(); child.join()
sys.exit(any(process.exitcode for process in ranks))
"""


@pytest.mark.thorough
def test_collectives_eagerly_and_in_a_graph(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "store"],
        env=os.environ | {"ASCEND_RT_VISIBLE_DEVICES": "2,5,6"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-7:] == ["True", "True", "0", "0", "2", "1", "8"], done.stdout
