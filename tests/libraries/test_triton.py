"""The most telling of tests/triton_backend, which `make test-triton` runs whole."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="PyPI's PyTorch brings Triton only on Linux")

CHOSEN = {
    "test_language.py": [
        "test_tiles_that_pass_through_shared_memory_in_pieces",
        "test_products",
        "test_folds_take_any_function",
        "test_loops_calls_and_early_returns",
        "test_block_pointers_descriptors_and_tuples",
        "test_a_lock_and_a_counter",
        "test_integers_wrap_and_truncate",
    ],
    "test_runtime.py": [
        "test_a_graph_replays_it",
        "test_a_stray_store_is_skipped_and_reported",
        "test_what_is_not_covered_is_named_with_its_line",
        "test_another_gpus_driver_keeps_its_own_tensors",
        "test_inductor_is_not_told_that_it_can_write_triton",
    ],
}

for file, names in CHOSEN.items():
    tests = runpy.run_path(str(Path(__file__).parents[1] / "triton_backend" / file))
    globals().update({name: tests[name] for name in names})
