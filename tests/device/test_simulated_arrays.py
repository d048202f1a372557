import subprocess
import sys
from pathlib import Path


def test_arrays_on_the_simulated_gpus():
    """In a process of its own: where another test has imported torch, the real NCCL takes the simulated one's place."""
    suite = Path(__file__).with_name("simulated_arrays_suite.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", suite], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
