"""Inputs that end at an unreadable page, and the comparison of an operator with its formula."""

import ctypes
import mmap

import torch
from torch.utils._pytree import tree_leaves

MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
LIBC = ctypes.CDLL(None)


def fenced(tensor):
    """A copy of the tensor, such that touching one byte past its end kills the process."""
    if not tensor.numel():
        return tensor
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(
        memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes
    )
    end = ctypes.c_void_p(copy.data_ptr() + tensor.nbytes)
    assert LIBC.mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


def normal(shape, dtype, spread=1.0):
    return fenced((torch.randn(shape) * spread).to(dtype))


def agrees(operator, *args, **kwargs):
    """The host is within one rounding of the formula, and gives the same bits a second time."""
    result = operator(*args, **kwargs)
    expected, again = operator.formula(*args, **kwargs), operator(*args, **kwargs)
    for ours, theirs, repeat in zip(*map(tree_leaves, (result, expected, again)), strict=True):
        rounding = max(torch.finfo(ours.dtype).eps, 1e-5) if ours.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, rtol=rounding, atol=2e-5)
        assert torch.equal(ours, repeat)
    return result
