# Exported from notebooks/scaling/06_sleep.md; last synced as 276d09360976.
"""Find the tensors that a model holds, without knowing what kinds of layer it has."""

from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType

from torch import Tensor, nn

from ascend_ref.lora.layers import AdaptedMethod


def parts(value: object) -> dict[object, object]:
    """What a container, a function or one of this package's own objects refers to."""
    match value:
        case nn.Module():
            return {}  # it has a turn of its own
        case AdaptedMethod():
            return parts(value.base)
        case dict():
            return value
        case list() | tuple():
            return dict(enumerate(value))
        case partial():
            return dict(enumerate([value.func, *value.args, *value.keywords.values()]))
        case MethodType():
            return parts(value.__self__)
    if not str(getattr(value, "__module__", "")).startswith("ascend_ref."):
        return {}
    if isinstance(value, FunctionType):
        return dict(enumerate(cell.cell_contents for cell in value.__closure__ or ()))
    return getattr(value, "__dict__", {})


def search(path: str, value: object, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif id(value) not in above:
        for key, part in parts(value).items():
            yield from search(f"{path}.{key}".lstrip("."), part, (*above, id(value)))


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, and whatever its layers keep beside them, by path."""
    found: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules():
        if not any(".rotary_embedding" in kind.__module__ for kind in type(module).__mro__):
            public = {key: value for key, value in vars(module).items() if key[0] != "_"}
            found.update(search(name, public | dict(module.named_buffers(recurse=False))))
    return {path: tensor for path, tensor in found.items() if tensor.numel()}
