ENVIRONMENT := .conda
PREFIX := $(CURDIR)/$(ENVIRONMENT)
BIN := $(PREFIX)/bin
BUILD := build/cmake
INSTALLER := $(or $(shell command -v micromamba || command -v mamba || command -v conda),$(MAMBA_EXE),$(CONDA_EXE))
CXX_FILES = $(shell find src include tests examples -name '*.cpp' -o -name '*.h')
TORCH := 2.14
# Tests mostly wait for a driver to compile, which uses one core.
PYTEST = "$(BIN)/python" -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
CTEST = GALLIVM_PERF=nopt ctest --parallel --output-on-failure --no-tests=error --test-dir
MESA := build/other-gpus
WHEEL_PREFIX := $(CURDIR)/build/wheel-environment
WEB_PREFIX := $(CURDIR)/build/web-environment
PLATFORMS := windows-python msvc macos windows-core linux-arm
TYPESCRIPT := 6.0.3
TYPEDOC := 0.28.20

# The compiler, and where conda puts things.
ifeq ($(OS),Windows_NT)  # in Git Bash, where CMake finds Visual Studio's
BIN := $(PREFIX)
TOOLCHAIN := CMAKE_PREFIX_PATH="$(PREFIX)/Library"
export PATH := $(PREFIX)/Library/bin;$(PREFIX)/Scripts;$(BIN);$(PATH)
else
TOOLCHAIN := CMAKE_PREFIX_PATH="$(PREFIX)" $(if $(filter Darwin,$(shell uname)),\
	CXX="$(BIN)/clang++" SDKROOT="$(shell xcrun --show-sdk-path)",CXX="$(BIN)/g++")
export PATH := $(BIN):$(PATH)
endif

NO_INSTALLER := anygpu needs micromamba, mamba or conda to build. Install one, and put it on PATH
joined = $(subst $() ,$1,$(strip $2))
create_from = rm -rf $(@D) && "$(or $(INSTALLER),$(error $(NO_INSTALLER)))" env create --yes --prefix "$(CURDIR)/$(@D)" --file

define create_environment
$(create_from) $<
cp $< $@
endef

.PHONY: build demo test test-slow test-web-examples test-libraries test-gptq test-triton test-torch test-install npm npm-reference test-npm test-npm-slow sanitize other-gpus platforms wheel conformance benchmark benchmark-web lint format clean

build: $(ENVIRONMENT)/environment.yml
	$(TOOLCHAIN) "$(BIN)/python" -m pip install --verbose --no-build-isolation \
		--no-deps --no-index --disable-pip-version-check --root-user-action=ignore -Cbuild-dir=$(BUILD) \
		-Ccmake.define.ANYGPU_TESTS=ON -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache .

.conda/environment.yml: environment.yml
	rm -rf $(BUILD) build/sanitize
	$(create_environment)

build/wheel-environment/environment.yml: wheel-environment.yml
	rm -rf build/wheel-*
	$(create_environment)

build/web-environment/environment.yml: web-environment.yml
	$(create_environment)

build/platforms/tools/environment.yml: tools/platforms/environment.yml
	$(create_environment)

build/actionlint/environment.yml: .github/environment.yml
	$(create_environment)

demo: build
	"$(BIN)/python" examples/demo.py

test: build
	$(CTEST) $(BUILD)/tests/cpp
	ANYGPU_TEST_BUILD=$(BUILD) $(PYTEST) -m "not slow" $(ARGS)

test-slow: build
	$(PYTEST) -m "slow and not example"

test-web-examples: build
	$(PYTEST) -m example

site_packages = $$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')

# PyPI's PyTorch would load the system's C++ library, which may be too old for conda-forge's compiler and drivers.
load_own_libstdcxx = echo 'import ctypes, sys; ctypes.CDLL(sys.base_prefix + "/lib/libstdc++.so.6")' \
	> "$(call site_packages,$(1))/libstdcxx.pth"

define create_with_pypi_torch
sed '/pytorch=/d' $< > $(@D).yml && $(create_from) $(@D).yml && \
	$(@D)/bin/python -m pip install --root-user-action=ignore "torch==$*.*" && $(call load_own_libstdcxx,$(@D))
endef

# The latest releases from PyPI, with its PyTorch, which torchvision needs. They hide those of the environment below.
build/libraries/requirements.txt: tests/libraries/requirements.txt $(ENVIRONMENT)/environment.yml
	"$(BIN)/python" -m venv --clear --system-site-packages $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --ignore-installed "torch==$(TORCH).*" --requirement $<
	$(call load_own_libstdcxx,$(@D))
	cp $< $@

test-libraries: build build/libraries/requirements.txt
	build/libraries/bin/python -m pytest -q --numprocesses 2 --dist worksteal tests/libraries $(ARGS)

define layer_on_libraries
build/libraries/bin/python -m venv --clear --system-site-packages $(@D)
echo "import site; site.addsitedir('$(call site_packages,build/libraries)')" > "$(call site_packages,$(@D))/libraries.pth"
$(@D)/bin/python -m pip install --quiet --no-compile --requirement $<
cp $< $@
endef

# A layer on top of those, since peft imports GPTQModel wherever it is installed, which would change the other tests.
build/gptq/requirements.txt: tests/libraries/gptq-requirements.txt build/libraries/requirements.txt
	$(layer_on_libraries)

test-gptq: build build/gptq/requirements.txt
	build/gptq/bin/python -m pytest -q tests/libraries/test_gptq.py $(ARGS)

build/triton/requirements.txt: tests/triton_backend/requirements.txt build/libraries/requirements.txt
	$(layer_on_libraries)

test-triton: build build/triton/requirements.txt
	build/triton/bin/python -m pytest -q --numprocesses 2 --dist worksteal tests/triton_backend $(ARGS)

# With conda-forge's CPU build of that PyTorch, on whichever Python it exists for, or else with PyPI's.
build/torch-%/environment.yml: environment.yml
	mkdir -p build
	sed -e 's/pytorch=[0-9.]*/pytorch=$*./' -e 's/python=.*/python>=3.11/' $< > $(@D).yml
	$(create_from) $(@D).yml || { $(create_with_pypi_torch); }
	mv $(@D).yml $@

# Each build lies in its own environment, so relative paths are alike, and ccache shares the layers below PyTorch.
test-torch: build/torch-$(TORCH)/environment.yml
	CCACHE_BASEDIR="$(CURDIR)" CCACHE_COMPILERCHECK="%compiler% -dumpfullversion" \
		$(MAKE) test ENVIRONMENT=$(<D) BUILD=$(<D)/build

npm: export PATH := $(WEB_PREFIX)/bin:$(PATH)
npm: build/web-environment/environment.yml
	$(MAKE) -f web/package/Makefile --silent --jobs $(shell getconf _NPROCESSORS_ONLN) TYPESCRIPT=$(TYPESCRIPT)

npm-reference: $(ENVIRONMENT)/environment.yml
	npx --yes --package typescript@$(TYPESCRIPT) --package typedoc@$(TYPEDOC) typedoc --options web/package/typedoc.json

test-npm: build npm
	$(PYTEST) tests/npm -m "not slow" $(ARGS)

test-npm-slow: build npm
	$(PYTEST) tests/npm -m slow

sanitize: .conda/environment.yml
	$(TOOLCHAIN) "$(BIN)/cmake" -B build/sanitize -G Ninja -DANYGPU_TESTS=ON -DANYGPU_SANITIZE=ON
	"$(BIN)/cmake" --build build/sanitize
	LSAN_OPTIONS=suppressions="$(CURDIR)/tests/cpp/leaks.txt" $(CTEST) build/sanitize/tests/cpp

$(MESA)/tools/environment.yml: tools/other_gpus/environment.yml
	$(create_environment)

$(MESA)/drivers/fetch.sh: tools/other_gpus/fetch.sh tools/unpack_debian.sh | $(MESA)/tools/environment.yml .conda/environment.yml
	rm -rf $(@D)
	PATH="$(CURDIR)/$(MESA)/tools/bin:$$PATH" $< $(@D)
	cp $< $@

other-gpus: build $(MESA)/drivers/fetch.sh
	"$(BIN)/python" tools/other_gpus/report.py $(ARGS)

platforms: $(addprefix platform-,$(PLATFORMS))

platform-%: build/platforms/tools/environment.yml
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" $(MAKE) -f tools/platforms/Makefile INSTALLER="$(INSTALLER)" TORCH=$(TORCH) $*

# Against PyPI's PyTorch. With several versions in TORCH, the wheel has a library for each.
wheel: export PATH := $(WHEEL_PREFIX)/bin:$(PATH)
wheel: OUT = build/wheel-$(firstword $(TORCH))
wheel: DIST = dist/torch-$(call joined,-,$(TORCH))
wheel: build/wheel-environment/environment.yml
	rm -rf $(OUT)/dist
	"$(WHEEL_PREFIX)/bin/python" cmake/fetch_torch.py build/torch --versions $(TORCH)
	ANYGPU_TORCH_PATH=$(call joined,:,$(TORCH:%=build/torch/%)) CXX=g++ CMAKE_PREFIX_PATH="$(WHEEL_PREFIX)" \
		"$(WHEEL_PREFIX)/bin/python" -m pip wheel --verbose --no-build-isolation --no-deps --wheel-dir $(OUT)/dist -Cbuild-dir=$(OUT) .
	rm -rf $(DIST)
	"$(WHEEL_PREFIX)/bin/auditwheel" repair --exclude libtorch_cpu.so --exclude libc10.so --wheel-dir $(DIST) $(OUT)/dist/*.whl

test-install:
	$(MAKE) wheel TORCH="2.11 2.14"
	python3 tools/check_install.py $(ARGS)

conformance: build
	PYTHONPATH=tests "$(BIN)/python" -m conformance $(ARGS)

benchmark: build
	"$(BIN)/python" benchmarks/run.py

benchmark-web: build npm
	rm -rf build/benchmark-web && cp -r benchmarks/web build/benchmark-web
	npm install --prefix build/benchmark-web --no-audit --no-fund --ignore-scripts build/npm/anygpu.tgz @jax-js/jax onnxruntime-web webgpu
	"$(BIN)/python" benchmarks/web/encoder.py build/benchmark-web $(ARGS)
	LD_LIBRARY_PATH="$(PREFIX)/lib" VK_ADD_DRIVER_FILES="$(PREFIX)/share/vulkan/icd.d" node build/benchmark-web/run.mjs $(ARGS)

lint: build build/actionlint/environment.yml
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	PATH="$(CURDIR)/build/actionlint/bin:$$PATH" actionlint
	"$(BIN)/npx" --yes --package typescript@$(TYPESCRIPT) tsc
	"$(BIN)/npx" --yes --package typescript@$(TYPESCRIPT) tsc --project examples/spiral
	"$(BIN)/npx" --yes --package typescript@$(TYPESCRIPT) tsc --project examples/gpt2
	"$(BIN)/python" tools/tidy.py $(BUILD)

format: .conda/environment.yml
	@"$(BIN)/clang-format" -i $(CXX_FILES)
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

clean:
	rm -rf build
