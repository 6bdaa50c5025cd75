# Exported from notebooks/features/07_quantization.md; last synced as 54a35b142fc1.
"""The ways to multiply by a quantized weight. Only these call the integer operators."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ascend_ref import ops
from ascend_ref.device.current import current_device
from ascend_ref.quantization.weights import Weight


def place(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A dense copy, so that nothing keeps a checkpoint's file mapped."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).to(device)


class WeightOnly:
    def __init__(self, weight: Weight, dtype: torch.dtype, device: torch.device) -> None:
        if weight.bits == 4 and len(weight.values) % 8 == 0:
            values = ops.npu_convert_weight_to_int4pack(place(weight.values.T, torch.int32, device))
        else:
            values = place(weight.values.T, torch.int8, device)
        self.values, self.group = ops.pack_quantized(values), weight.group
        self.scales = place(weight.scales.T, dtype, device)
        self.offsets = place(-weight.zeros.T, dtype, device) if weight.zeros.any() else None
        wide = torch.float32 if dtype == torch.bfloat16 else dtype
        self.bias = None if weight.bias is None else place(weight.bias, wide, device)
        self.order = None if weight.order is None else place(weight.order, torch.int32, device)

    def __call__(self, x: Tensor) -> Tensor:
        if self.order is not None:
            x = x.index_select(1, self.order)
        x = x.contiguous()
        return ops.npu_weight_quant_batchmatmul(
            x, self.values, self.scales, self.offsets, None, None, self.bias, self.group
        )


class Dynamic:
    def __init__(self, weight: Weight, dtype: torch.dtype, device: torch.device) -> None:
        values = place(weight.values.T, torch.int8, device)
        self.values = current_device().pack(values, also_table=weight.table)
        self.scales = place(weight.scales[:, 0], torch.float32, device)
        self.bias = None if weight.bias is None else place(weight.bias, torch.float32, device)

    def __call__(self, x: Tensor) -> Tensor:
        rounded, steps = ops.npu_dynamic_quant(x)
        return ops.npu_quant_matmul(
            rounded,
            self.values,
            self.scales,
            pertoken_scale=steps,
            bias=self.bias,
            output_dtype=x.dtype,
        )


class Static:
    def __init__(self, weight: Weight, dtype: torch.dtype, device: torch.device) -> None:
        factor, zero = torch.tensor([[1 / weight.input_scale], [weight.input_zero]], dtype=dtype)
        self.factor, self.zero = place(factor, dtype, device), place(zero, dtype, device)
        scales = weight.scales[:, 0].double() / factor.double()
        bias = -zero.double() * weight.values.sum(1)
        if weight.bias is not None:
            bias += weight.bias / scales
        self.values = ops.npu_format_cast(place(weight.values.T, torch.int8, device), ops.NZ)
        self.scales = place(scales, torch.float32, device)
        self.bias = place(bias.round(), torch.int32, device)

    def __call__(self, x: Tensor) -> Tensor:
        rounded = ops.npu_quantize(x, self.factor, self.zero, torch.qint8, -1, False)
        return ops.npu_quant_matmul(
            rounded, self.values, self.scales, bias=self.bias, output_dtype=x.dtype
        )


def scheme(
    weight: Weight, dtype: torch.dtype, device: torch.device
) -> WeightOnly | Dynamic | Static:
    plain = weight.bits == 8 and not weight.group and not weight.zeros.any()
    if weight.inputs == "half" or weight.order is not None or not plain:
        return WeightOnly(weight, dtype, device)
    if weight.inputs == "dynamic":
        return Dynamic(weight, dtype, device)
    return Static(weight, dtype, device)


MOST_OUTPUTS = 65_280  # the operators' limit, rounded down to whole tiles


def stack(parts: Sequence[Weight]) -> Sequence[Weight]:
    """One weight with the rows of all, if they treat their input alike."""
    habits = [
        (p.name, p.group, p.input_scale, p.input_zero, p.order is None or p.order.tolist())
        for p in parts
    ]
    if len(parts) == 1 or any(habit != habits[0] for habit in habits):
        return parts
    tensors = parts[0].by_row()
    for name in tensors:
        tensors[name] = torch.cat([getattr(part, name) for part in parts])
    return [replace(parts[0], **tensors)]


class Product:
    """`x @ weight.T + bias`, where the weight's rows are those of `parts`, in order."""

    def __init__(self, parts: Sequence[Weight], dtype: torch.dtype, device: torch.device) -> None:
        self.pieces = [
            scheme(part.rows(slice(start, start + MOST_OUTPUTS)), dtype, device)
            for part in stack(parts)
            for start in range(0, len(part.values), MOST_OUTPUTS)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        if len(self.pieces) == 1:
            return self.pieces[0](x)
        return torch.cat([piece(x) for piece in self.pieces], dim=1)
