from pathlib import Path

import pytest
from processes import finished, started
from torch.utils import backend_registration


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot host a device that is written in Python",
)
def test_everything_runs_on_a_simulated_device(tmp_path):
    checks = Path(__file__).with_name("on_device.py")
    with started("-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", checks) as process:
        assert " passed" in finished(process)
