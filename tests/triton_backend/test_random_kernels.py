import os

import pytest
import random_kernels
import torch

FIRST = 1000 * int(os.environ.get("ANYGPU_TEST_SEED", "0"))
COUNT = 16 * int(os.environ.get("ANYGPU_TEST_ROUNDS", "1"))


@pytest.mark.parametrize(
    ("first", "disabled"), [(FIRST, ""), (FIRST + 300, "matrices"), (FIRST + 600, "subgroups,int64,float16")]
)
def test_random_kernels_match_the_interpreter(first, disabled, tmp_path, run_python):
    source = tmp_path / "kernels.py"
    source.write_text(random_kernels.source_of(range(first, first + COUNT)))
    run_python(random_kernels.__file__, source, "cpu", tmp_path / "expected.pt", TRITON_INTERPRET="1")
    run_python(random_kernels.__file__, source, "anygpu", tmp_path / "found.pt", ANYGPU_DISABLE=disabled)
    expected, found = torch.load(tmp_path / "expected.pt"), torch.load(tmp_path / "found.pt")
    assert len(expected) == COUNT
    assert [seed for seed in expected if not torch.equal(found[seed], expected[seed])] == [], f"see {source}"
