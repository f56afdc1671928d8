import os

import random_kernels
import torch

FIRST = 1000 * int(os.environ.get("ANYGPU_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + 24 * int(os.environ.get("ANYGPU_TEST_ROUNDS", "1")))


def test_random_kernels_match_the_interpreter(tmp_path, run_python):
    source, answers = tmp_path / "kernels.py", tmp_path / "answers.pt"
    source.write_text(random_kernels.source_of(SEEDS))
    run_python(random_kernels.__file__, source, answers, TRITON_INTERPRET="1")
    expected, kernels = torch.load(answers), random_kernels.kernels_in(source)
    wrong = [
        seed for seed in SEEDS if not torch.equal(random_kernels.run(kernels[seed], seed, "anygpu"), expected[seed])
    ]
    assert wrong == [], f"see {source}"
