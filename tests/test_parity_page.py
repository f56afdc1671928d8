import itertools
import json
import re

import pytest

from torch_anygpu._cases import all_cases
from torch_anygpu._web.parity import write_page

pytestmark = pytest.mark.slow
FINISHED = "document.querySelector('[data-state=passed], [data-state=failed]')"


def test_every_check_passes(page, run_python, tmp_path):
    run_python("-m", "torch_anygpu", "web-check", tmp_path)
    checks = json.loads((tmp_path / "checks.json").read_text())["checks"]
    assert len({(check["group"], check["name"]) for check in checks}) == len(checks) >= 1500
    with page.showing(tmp_path):
        page.wait_for(FINISHED)
        page.screenshot("parity", 760)
        assert not page.text("#failures"), page.text("#report")
        assert page.text("#status") == f"All {len(checks)} checks passed"


def test_the_built_in_pow_is_reported(page, tmp_path):
    """As if a kernel had trusted WGSL's pow."""
    cases = [case for case in itertools.islice(all_cases(), 40) if re.match("pow of|complex abs", case.name)]
    write_page(tmp_path, cases)
    suite = json.loads((tmp_path / "checks.json").read_text())
    (step,) = suite["checks"][1]["plan"]["steps"]
    source = suite["kernels"][step["kernel"]]
    suite["kernels"][step["kernel"]] = source[: source.index("fn main")] + (
        "fn main(@builtin(local_invocation_index) i: u32) { _ = p[0];"
        "if (i < 9) { b0[i] = bitcast<vec4u>(pow(bitcast<vec4f>(b1[i]), bitcast<vec4f>(b2[i]))); } }"
    )
    suite["checks"][1]["name"] += " <b>"
    (tmp_path / "checks.json").write_text(json.dumps(suite))
    with page.showing(tmp_path):
        page.wait_for(FINISHED)
        page.screenshot("parity-failure", 760)
        assert page.text("#status") == "1 of 2 checks failed"
        failure = page.text("#failures")
        assert re.search(
            r"and zero <b>\n.*\ninput: +-2\ninput: +-0.5\nexpected: NaN\nactual: +0.7071", failure
        )
        page.send("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
        page.send("Emulation.setFocusEmulationEnabled", enabled=True)
        report = page.run(
            "await document.querySelector('button').onclick(); return navigator.clipboard.readText()"
        )
        assert failure in report
        assert re.search(r"Browser: .*Chrome.*\n- Adapter: .*swiftshader", report)
