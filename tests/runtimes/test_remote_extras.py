import subprocess
import sys

import pytest

WITHOUT = """
import sys
sys.modules[sys.argv[2]] = None
from rolloutd.runtimes.runtime import find_runtime
find_runtime(sys.argv[1])
"""


@pytest.mark.parametrize(("runtime", "library"), [("container", "aiodocker"), ("prime", "prime_sandboxes")])
def test_a_missing_extra_is_named_with_its_install_command(runtime, library):
    failed = subprocess.run([sys.executable, "-c", WITHOUT, runtime, library], capture_output=True, text=True)
    assert f"SetupError: the {runtime} runtime needs the `{runtime}` extra" in failed.stderr
