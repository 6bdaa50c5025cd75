import random

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_on_several_threads():
    """Three threads share work unevenly, whatever the machine has."""
    random.seed(0)
    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
