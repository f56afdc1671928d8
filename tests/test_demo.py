import re


def test_the_demo_trains_on_the_device(run_python):
    output = run_python("examples/demo.py", ANYGPU_CHECK_KEYS="0").stdout
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) >= 95
    assert " 0 CPU fallbacks" in output
