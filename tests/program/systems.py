import shutil
import subprocess

import pytest


def _has_namespaces():
    command = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


# It does not ask our own sandbox, so that a broken one fails its tests.
needs_sandbox = pytest.mark.skipif(not _has_namespaces(), reason="this system has no namespaces")
