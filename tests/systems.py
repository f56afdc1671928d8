"""Marks for tests that need what some operating system lacks."""

import ctypes
import os
import sys

import pytest

WINDOWS = sys.platform == "win32"

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
needs_signals = pytest.mark.skipif(WINDOWS, reason="sends a signal to a process")
needs_kineto = pytest.mark.skipif(WINDOWS, reason="PyTorch for Windows takes no plug-in for its profiler")
hides_drivers = pytest.mark.skipif(
    WINDOWS and bool(ctypes.windll.shell32.IsUserAnAdmin()),
    reason="Vulkan's loader ignores VK_DRIVER_FILES in an elevated process",
)
