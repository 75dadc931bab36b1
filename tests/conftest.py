"""Fixtures that all tests share."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def hip_sdk(tmp_path_factory):
    """A ROCm-shaped folder around the real clang, which is its lib/llvm/bin/clang++."""
    sdk = tmp_path_factory.mktemp("sdk") / "rocm"
    subprocess.run([ROOT / "scripts/rig/hip-sdk", sdk], check=True)
    return sdk
