# Exported from notebooks/engine/09_sampling.md; last synced as e4cdc2d609c4.
"""From logits to tokens, for a whole batch at once and without leaving the device."""

from collections.abc import Callable

from torch import Tensor

# Takes float32 logits [rows, vocab] and the token that each row follows; may work in place.
Edit = Callable[[Tensor, Tensor], Tensor]
