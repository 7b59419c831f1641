import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture
def path(tmp_path):
    """Where a checkpoint can be saved."""
    return tmp_path / "checkpoint"
