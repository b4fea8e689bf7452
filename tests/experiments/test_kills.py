import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_results(tiny_root, tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "scripts" / "kills.py", tiny_root, tmp_path, "4"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("4 kills") == 2
