import os

import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import OfflineModeIsEnabled

from tests.services import free_port


def test_a_test_that_is_not_slow_cannot_reach_a_hub():
    assert os.environ["HF_HUB_OFFLINE"] == "1"  # for the processes that it starts
    with pytest.raises(OfflineModeIsEnabled):
        HfApi(endpoint=f"http://127.0.0.1:{free_port()}", token=False).model_info("any/model")
