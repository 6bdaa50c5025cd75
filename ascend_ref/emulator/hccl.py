# Exported from notebooks/scaling/04_emulated_cards.md; last synced as a1b2b3cfeb35.
"""HCCL's side of a collective, done by gloo on the addresses that torch_npu passes."""

import atexit
import ctypes
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_ref.emulator.card import Card

Carrier = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_size_t] * 6)
Work = Callable[[], Any]  # returns when the collective is done
NARROW = 0xFFFFFFFF  # a 32-bit argument leaves the rest of its register undefined
FAILED = 4  # HCCL_E_INTERNAL
# By their numbers in hccl_types.h.
DTYPES = {0: torch.int8, 1: torch.int16, 2: torch.int32, 3: torch.float16, 4: torch.float32}
DTYPES |= {5: torch.int64, 7: torch.uint8, 10: torch.float64, 11: torch.bfloat16}
REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX, dist.ReduceOp.MIN)


def view(address: int, count: int, dtype: int) -> Tensor:
    kind = DTYPES[dtype & NARROW]
    memory = (ctypes.c_char * (count * kind.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=kind) if count else torch.empty(0, device="cpu")


def reduce(group: Any, source: Tensor, target: Tensor, how: int, start: int = 0) -> None:
    """Reduce all of `source`, and keep as much as `target` takes, from `start` on."""
    total = source.clone()
    group.allreduce([total], REDUCTIONS[how & NARROW]).wait()
    target.copy_(total[start : start + len(target)])


class Hccl:
    """A method is called in place of the HCCL function of its name, with that one's arguments."""

    def __init__(self, card: Card) -> None:
        self.card, self.carrier = card, Carrier(self.hear)
        self.groups: dict[int, Any] = {}  # by communicator

    def connect(self) -> None:
        pointer = ctypes.c_void_p.in_dll(self.card.library, "carrier")
        pointer.value = ctypes.cast(self.carrier, ctypes.c_void_p).value
        atexit.register(lambda: self.groups.clear())  # which also keeps this object alive

    def hear(self, function: bytes, *arguments: int) -> int:
        try:
            if task := getattr(self, name := function.decode())(*arguments):
                self.launch(name, torch.inference_mode()(task))
        except Exception as error:  # it cannot cross C
            self.card.explain(error)
            return FAILED
        return 0

    def launch(self, name: str, task: Work) -> None:
        card = self.card
        if card.tape is None:
            card.note("launch", name)
        if card.tape is None and card.computing and not card.backlog:
            task()  # outside the card's lock: the peer may be waiting for another of our threads
        else:
            card.enqueue(task)

    def HcclGetRootInfo(self, root: int, *_: int) -> None:
        ctypes.memmove(root, uuid.uuid4().bytes, 16)

    def HcclCommInitRootInfoConfig(
        self, ranks: int, root: int, rank: int, config: int, result: int, _: int
    ) -> None:
        name = ctypes.string_at(root, 16).hex()
        shared = dist.distributed_c10d._get_default_store()
        store = torch._C._distributed_c10d.PrefixStore(name, shared)
        group = dist.ProcessGroupGloo(store, rank & NARROW, ranks & NARROW, dist.default_pg_timeout)
        self.groups[id(group)] = group
        ctypes.c_size_t.from_address(result).value = id(group)

    def HcclAllReduce(
        self, send: int, to: int, count: int, dtype: int, how: int, comm: int
    ) -> Work:
        source, target = view(send, count, dtype), view(to, count, dtype)
        return partial(reduce, self.groups[comm], source, target, how)

    def HcclReduceScatter(
        self, send: int, to: int, count: int, dtype: int, how: int, comm: int
    ) -> Work:
        group = self.groups[comm]
        source, target = view(send, count * group.size(), dtype), view(to, count, dtype)
        return partial(reduce, group, source, target, how, count * group.rank())

    def HcclAllGather(self, send: int, to: int, count: int, dtype: int, comm: int, _: int) -> Work:
        group = self.groups[comm]
        parts = list(view(to, count * group.size(), dtype).chunk(group.size()))
        return lambda: group.allgather([parts], [view(send, count, dtype)]).wait()

    def HcclBroadcast(
        self, data: int, count: int, dtype: int, root: int, comm: int, _: int
    ) -> Work:
        return lambda: self.groups[comm].broadcast(view(data, count, dtype), root & NARROW).wait()

    def HcclSend(self, data: int, count: int, dtype: int, peer: int, comm: int, _: int) -> Work:
        return lambda: self.groups[comm].send([view(data, count, dtype)], peer & NARROW, 0).wait()

    def HcclRecv(self, data: int, count: int, dtype: int, peer: int, comm: int, _: int) -> Work:
        return lambda: self.groups[comm].recv([view(data, count, dtype)], peer & NARROW, 0).wait()
