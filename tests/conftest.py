import os
import random
import re
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

os.environ.setdefault("ANYGPU_STRICT", "1")
os.environ.setdefault("ANYGPU_CHECK_KEYS", "1")
# Without it, lavapipe crashes in one of two processes that make its stand-in for this folder at once.
os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())

# The validation layer is on wherever it is installed beside Python, as it is by `make build`.
LAYERS = Path(sys.base_prefix, "share/vulkan/explicit_layer.d")
VALIDATION_LOGS = Path(tempfile.mkdtemp(prefix="anygpu-validation-"))
if LAYERS.is_dir():
    os.environ["VK_ADD_LAYER_PATH"] = str(LAYERS)
    os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
    os.environ["VK_KHRONOS_VALIDATION_LOG_FILENAME"] = str(VALIDATION_LOGS / "tests.log")
    os.environ["VK_KHRONOS_VALIDATION_REPORT_FLAGS"] = "error,warn"
    os.environ["VK_KHRONOS_VALIDATION_VALIDATE_SYNC"] = "true"

import torch  # noqa: E402
from browser import page  # noqa: E402, F401
from parity import check_dtypes  # noqa: E402, F401

import torch_anygpu  # noqa: E402

torch_anygpu.enable()


def pytest_addoption(parser):
    parser.addoption("--shuffle", metavar="SEED", help="run the tests in a random order")


def pytest_collection_modifyitems(config, items):
    if seed := config.getoption("shuffle"):
        random.Random(seed).shuffle(items)


@pytest.fixture(autouse=True)
def validation_layer_is_silent():
    before = {log: log.stat().st_size for log in VALIDATION_LOGS.iterdir()}
    yield
    for log in VALIDATION_LOGS.iterdir():
        assert log.read_bytes()[before.get(log, 0) :].decode() == ""


@pytest.fixture(autouse=True)
def as_in_a_new_program():
    """What a test draws, fuses, plans and compiles must not depend on which tests its worker ran before."""
    torch.manual_seed(0)
    torch.ops.anygpu.forget_history()
    compiled = _frames_compiled()
    yield
    if _frames_compiled() != compiled:
        torch.compiler.reset()
    if torch.anygpu.is_initialized():
        torch.anygpu.synchronize()  # a fault that the test has left unread is its own


def _frames_compiled():
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0)


@pytest.fixture
def default_fusion(monkeypatch):
    """For tests of when a chain is fused, in runs with ANYGPU_FUSION=unbounded."""
    monkeypatch.delenv("ANYGPU_FUSION", raising=False)
    torch.ops.anygpu.forget_history()


@pytest.fixture
def fallback_allowed(monkeypatch):
    monkeypatch.setenv("ANYGPU_STRICT", "0")


@pytest.fixture
def mock_loader(request):
    """Variables that put tests/cpp/mock_loader.cpp between a new process and the Vulkan loader."""
    build = request.config.rootpath / os.environ.get("ANYGPU_TEST_BUILD", "build/cmake")
    mock = build / "tests/cpp/mock_loader/libvulkan.so.1"
    if not mock.exists() and "CI" not in os.environ:
        pytest.skip("needs the mock loader that `make build` makes on Linux")
    torch.anygpu.init()
    real = re.search(r"/\S*/libvulkan\.so\S*", Path("/proc/self/maps").read_text())[0]
    drivers = str(Path(sys.base_prefix, "share/vulkan/icd.d"))
    return {"LD_PRELOAD": str(mock), "MOCK_REAL_LOADER": real, "VK_ADD_DRIVER_FILES": drivers}


@pytest.fixture
def run_python(request):
    """Runs code, or a script or module, in a new process, and returns the finished process."""

    def run(*arguments, status=0, **variables):
        log = VALIDATION_LOGS / f"{uuid.uuid4()}.log"
        environment = os.environ | {"VK_KHRONOS_VALIDATION_LOG_FILENAME": str(log)} | variables
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
            cwd=request.config.rootpath,
        )
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        done.stdout = re.sub(r"Validation Layer Info - Logging.*\n", "", done.stdout)
        return done

    return run
