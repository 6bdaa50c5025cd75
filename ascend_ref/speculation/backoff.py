# Exported from notebooks/features/04_speculation.md; last synced as d5e66fa9d6a5.
"""How many drafts pay, judged from a request's recent luck and the size of the batch."""

MEMORY = 0.92  # the weight that the record keeps at each judged token
FIRST_REST, LONGEST_REST = 32, 2048  # in steps


def draft_price(row_cost: float, batch: int, drafter_cost: float) -> float:
    """What one draft costs a request, where its share of a plain step costs 1."""
    return row_cost / (1 / batch + row_cost) + drafter_cost


def best_length(acceptance: float, price: float, most: int) -> int:
    """Add drafts while the next one yields more tokens for its price than the step does so far."""
    length, tokens, survival = 0, 1.0, acceptance
    while length < most and survival * (1 + length * price) > tokens * price:
        length, tokens, survival = length + 1, tokens + survival, survival * acceptance
    return length


class Record:
    """One request's recent hits and misses."""

    def __init__(self, prior: tuple[float, float]) -> None:
        self.prior = prior
        self.hits, self.misses = prior
        self.guess: list[int] = []
        self.idle, self.rest = 0, FIRST_REST

    @property
    def acceptance(self) -> float:
        return self.hits / (self.hits + self.misses)

    def judge(self, gained: list[int]) -> None:
        """Compare the last guess with the tokens that followed it."""
        for guessed, token in zip(self.guess, gained, strict=False):
            self.hits = self.hits * MEMORY + (guessed == token)
            self.misses = self.misses * MEMORY + (guessed != token)
            if guessed != token:
                break
        if self.hits > 2 * self.prior[0] + 1:
            self.rest = FIRST_REST
        self.idle = 0 if self.guess else self.idle + 1
        if self.idle == self.rest:
            self.hits, self.misses = self.prior
            self.idle, self.rest = 0, min(4 * self.rest, LONGEST_REST)
