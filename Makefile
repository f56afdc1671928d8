PREFIX := $(CURDIR)/.conda
BIN := $(PREFIX)/bin
BUILD := build/cmake
INSTALLER := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))) $(MAMBA_EXE) $(CONDA_EXE))
CXX_FILES = $(shell find src tests -name '*.cpp' -o -name '*.h')
export PATH := $(BIN):$(PATH)

.PHONY: build demo test conformance benchmark lint format clean

build: .conda/environment.yml
	CXX="$(BIN)/g++" CMAKE_PREFIX_PATH="$(PREFIX)" "$(BIN)/python" -m pip install --verbose --no-build-isolation \
		--no-deps --no-index --disable-pip-version-check --root-user-action=ignore -Cbuild-dir=$(BUILD) \
		-Ccmake.define.ANYGPU_TESTS=ON -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache .

.conda/environment.yml: environment.yml
	@test -n "$(INSTALLER)" || { echo "anygpu needs micromamba, mamba or conda to build. Install one, and put it on PATH." >&2; exit 1; }
	rm -rf "$(PREFIX)" $(BUILD)
	"$(INSTALLER)" env create --yes --prefix "$(PREFIX)" --file environment.yml
	cp environment.yml $@

demo: build
	"$(BIN)/python" examples/demo.py

test: build
	$(BUILD)/tests/cpp/anygpu_tests --gtest_brief=1
	"$(BIN)/python" -m pytest -q

conformance: build
	PYTHONPATH=tests "$(BIN)/python" -m conformance $(ARGS)

benchmark: build
	"$(BIN)/python" benchmarks/run.py

lint: build
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	"$(BIN)/python" tools/tidy.py $(BUILD)

format: .conda/environment.yml
	@"$(BIN)/clang-format" -i $(CXX_FILES)
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

clean:
	rm -rf build
