"""What is measured. The peers import this too, so it needs only the standard library."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LORA_RANK = 16
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>What is this?"


@dataclass(frozen=True)
class Workload:
    """A batch of requests that arrive together. Each generates exactly `new_tokens`."""

    batch: int
    prompt_tokens: int  # of random tokens, unless there is `text`
    new_tokens: int  # none, for embeddings
    sampling: dict[str, Any] = field(default_factory=dict)  # greedy when empty
    text: str = ""
    schema: dict[str, Any] | None = None
    adapters: int = 0  # how many LoRA adapters the requests share
    images: bool = False  # each prompt is a new picture, of `prompt_tokens` tokens
    decoding: bool = False  # the clock starts at the first token

    @property
    def counted_tokens(self) -> int:
        """Generated tokens; or prompt tokens, where reading the prompt is the whole job."""
        generated = self.new_tokens - self.decoding
        return self.batch * (generated if self.new_tokens > 1 else self.prompt_tokens)

    def random_prompts(self, vocabulary_size: int) -> list[list[int]]:
        draw = random.Random(0)
        ordinary = range(100, vocabulary_size)  # the special tokens come first
        return [draw.choices(ordinary, k=self.prompt_tokens) for _ in range(self.batch)]

    def shortened(self) -> "Workload":
        """The same batch and options with little work: for warming up, and for --tiny."""
        prompt_tokens = min(self.prompt_tokens, max(64 // self.batch, 4))
        return replace(self, prompt_tokens=prompt_tokens, new_tokens=min(self.new_tokens, 4))


# So long that no request finishes early, and constrained and free text do the same work.
SCHEMA = {
    "type": "array",
    "minItems": 40,
    "items": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "population": {"type": "integer"},
            "coastal": {"type": "boolean"},
        },
        "required": ["city", "population", "coastal"],
        "additionalProperties": False,
    },
}
CITIES = "Cities, their populations, and whether each is on the coast, as JSON:\n"

PASSAGE = (
    "The ferry leaves the north pier at seven and calls at three islands before noon. Passengers "
    "with bicycles board first and stow them behind the wheelhouse. Tickets bought on board cost "
    "a little more than those from the harbour office, which opens half an hour before the first "
    "sailing. In winter the last island is served only on request, so tell the crew when you "
    "board. Dogs travel free but must stay on the lower deck. If the wind rises above force "
    "seven, the captain may turn back, and your ticket is then good for any crossing that week. "
    "Hot drinks are sold from a hatch near the stern until the boat begins its final approach."
)
COPYING = f"Notice:\n{PASSAGE}\n\nThe same notice again, word for word:\nThe ferry leaves the"
HEADING = '''def summarise(orders):
    """Return the value of the open orders, and the name of the dearest one."""
'''
FUNCTION = f"""{HEADING}    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    if largest is None:
        raise ValueError("there is nothing to summarise")
    return {{"value": total, "dearest": largest.name, "count": len(orders)}}
"""
# An edit that a model this small really makes. Drafts go wrong at each use of the name.
EDITING = f"# Before:\n{FUNCTION}\n# After renaming total to revenue:\n{HEADING}    revenue = 0"

# Sampled, because a small model that decodes greedily soon repeats itself, and drafts then hit.
STORY = "Nobody in the village could remember who had built the tower, and"
FRESH = {"temperature": 1.0, "seed": 0}
QUESTION = "A compiler translates a program in several stages. The first stage"
