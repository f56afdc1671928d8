import re
import shutil

import pytest

# It gives the page what the manual's lines print.
PAGE = """<script>
const log = console.log;
window.printed = new Promise((resolve, reject) => {
  console.log = resolve;
  addEventListener("error", (event) => reject(event.error));
});
</script><script type="module" src="./main.js"></script>"""


@pytest.fixture
def first_lines(pytestconfig):
    texts = ((pytestconfig.rootpath / name).read_text() for name in ("README.md", "docs/javascript.md"))
    (lines,) = {re.search(r"```js\n(.*?)```", text, re.S)[1] for text in texts}
    return lines


def test_the_package_is_small(pytestconfig):
    assert (pytestconfig.rootpath / "build/npm/anygpu.tgz").stat().st_size <= 700_000


def test_the_manuals_lines_train_a_network_under_vite(project, page, first_lines):
    site = project.folder / "lines"
    site.mkdir()
    (site / "main.js").write_text(first_lines)
    (site / "index.html").write_text(PAGE)
    project.shell("npx", "vite", "build", "lines")
    with page.showing(site / "dist"):
        assert page.run("return await printed") < 0.05


def test_programs_pass_strict_typescript(project, first_lines, pytestconfig):
    misuse = "// @ts-expect-error\nx.sum('rows');\nconst best: torch.Tensor = x.max(1).indices.add(x.var(1));"
    (project.folder / "typed.ts").write_text(first_lines + misuse)
    shutil.copy(pytestconfig.rootpath / "tests/npm/training.ts", project.folder)
    options = "--noEmit", "--strict", "--module", "nodenext", "--target", "es2022"
    project.shell("npx", "tsc", *options, "typed.ts", "training.ts")


def test_a_worker_under_esbuild(project, page):
    site = project.folder / "worker"
    site.mkdir()
    (site / "index.html").write_text("")
    (site / "source.js").write_text("""
        import { init, ones } from "anygpu";
        await init();
        let outside;
        { using x = (outside = ones([5])); postMessage([await x.sum().item(), x.is_disposed]); }
        postMessage(outside.is_disposed);
    """)
    options = "--bundle", "--minify", "--format=esm", "--target=es2022"
    project.shell("npx", "esbuild", "worker/source.js", *options, "--outfile=worker/worker.js")
    with page.showing(site):
        messages = page.run("""
            const worker = new Worker("worker.js", { type: "module" }), all = [];
            return new Promise((resolve, reject) => {
              worker.onmessage = ({ data }) => all.push(data) === 2 && resolve(all);
              worker.onerror = reject;
            });
        """)
    assert messages == [[5, False], True]


def test_the_spiral_example_learns(project, page, pytestconfig):
    ignored = shutil.ignore_patterns("tsconfig.json", "node_modules")
    shutil.copytree(pytestconfig.rootpath / "examples/spiral", project.folder / "spiral", ignore=ignored)
    project.shell("npx", "vite", "build", "spiral")
    with page.showing(project.folder / "spiral/dist"):
        page.wait_for("!/^Opening|^Step (?!120)/.test(document.querySelector('#status').textContent)")
        page.screenshot("spiral", 620)
        assert float(page.text("#status").removeprefix("Step 120 of 120: the loss is ")) < 0.05
