PREFIX := $(CURDIR)/.conda
BIN := $(PREFIX)/bin
BUILD := build/cmake
INSTALLER := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))) $(MAMBA_EXE) $(CONDA_EXE))
CXX_FILES = $(shell find src include tests examples -name '*.cpp' -o -name '*.h')
TORCH := 2.14
WHEEL_PREFIX := $(CURDIR)/build/wheel-environment
export PATH := $(BIN):$(PATH)

define create_environment
@test -n "$(INSTALLER)" || { echo "anygpu needs micromamba, mamba or conda to build. Install one, and put it on PATH." >&2; exit 1; }
rm -rf $(@D)
"$(INSTALLER)" env create --yes --prefix "$(CURDIR)/$(@D)" --file $<
cp $< $@
endef

.PHONY: build demo test test-slow sanitize wheel conformance benchmark lint format clean

build: .conda/environment.yml
	CXX="$(BIN)/g++" CMAKE_PREFIX_PATH="$(PREFIX)" "$(BIN)/python" -m pip install --verbose --no-build-isolation \
		--no-deps --no-index --disable-pip-version-check --root-user-action=ignore -Cbuild-dir=$(BUILD) \
		-Ccmake.define.ANYGPU_TESTS=ON -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache .

.conda/environment.yml: environment.yml
	rm -rf $(BUILD) build/sanitize
	$(create_environment)

build/wheel-environment/environment.yml: wheel-environment.yml
	$(create_environment)

demo: build
	"$(BIN)/python" examples/demo.py

test: build
	$(BUILD)/tests/cpp/anygpu_tests --gtest_brief=1
	"$(BIN)/python" -m pytest -q -m "not slow"

test-slow: build
	"$(BIN)/python" -m pytest -q -m slow

sanitize: .conda/environment.yml
	CXX="$(BIN)/g++" "$(BIN)/cmake" -B build/sanitize -G Ninja -DCMAKE_PREFIX_PATH="$(PREFIX)" -DANYGPU_TESTS=ON -DANYGPU_SANITIZE=ON
	"$(BIN)/cmake" --build build/sanitize
	LSAN_OPTIONS=suppressions=tests/cpp/leaks.txt build/sanitize/tests/cpp/anygpu_tests --gtest_brief=1

# Against PyPI's PyTorch, of which only the headers and two libraries are used.
wheel: export PATH := $(WHEEL_PREFIX)/bin:$(PATH)
wheel: build/wheel-environment/environment.yml
	"$(WHEEL_PREFIX)/bin/python" -m pip install --no-deps --root-user-action=ignore "torch==$(TORCH).*"
	CXX=g++ CMAKE_PREFIX_PATH="$(WHEEL_PREFIX)" "$(WHEEL_PREFIX)/bin/python" -m pip wheel --verbose --no-build-isolation \
		--no-deps --wheel-dir dist/torch-$(TORCH) -Cbuild-dir=build/wheel-$(TORCH) .

conformance: build
	PYTHONPATH=tests "$(BIN)/python" -m conformance $(ARGS)

benchmark: build
	"$(BIN)/python" benchmarks/run.py

lint: build
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	"$(BIN)/npx" --yes --package typescript@6.0.3 tsc
	"$(BIN)/python" tools/tidy.py $(BUILD)

format: .conda/environment.yml
	@"$(BIN)/clang-format" -i $(CXX_FILES)
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

clean:
	rm -rf build
