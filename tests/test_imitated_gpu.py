import os
import subprocess
import sys
from pathlib import Path


def test_on_the_imitated_gpu(shared):
    folder = Path(__file__).with_name("imitated_gpu")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", folder],
        env=os.environ | {"CAMOTTA_IMITATED_GPU": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
