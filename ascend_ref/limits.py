# Exported from notebooks/engine/03_options.md; last synced as a02dcf1ba25a.
"""A limit on one option, and what the user is told when it is not met."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

# The option's dotted path, the values that we honour, and why we honour no others.
Limit = tuple[str, Sequence[object], str]
NOT_BUILT = "it is not built in this backend"


def unmet(limits: Iterable[Limit], config: object) -> list[str]:
    return [
        f"{option} must be {' or '.join(map(str, honoured))}: {reason}"
        for option, honoured, reason in limits
        if attrgetter(option)(config) not in honoured
    ]
