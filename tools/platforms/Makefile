# Checks other systems from x86-64 Debian. `make platforms` runs this from the project's root, with its tools on PATH.
HERE := tools/platforms
OUT := build/platforms
WHEELS := python -m pip install --quiet --no-compile --only-binary :all: --root-user-action=ignore --target
ARM := $(CURDIR)/$(OUT)/debian-arm
ARM_LIBRARIES := $(ARM)/usr/lib/aarch64-linux-gnu
WINDOWS_PYTHON := $(HERE)/wine.sh $(OUT)/wine $(OUT)/python/python.exe
export ZIG_GLOBAL_CACHE_DIR := $(CURDIR)/$(OUT)/zig-cache
export ZIG_LOCAL_CACHE_DIR := $(ZIG_GLOBAL_CACHE_DIR)
export DEBIAN_FRONTEND := noninteractive

debian = dpkg --status $1 > /dev/null 2>&1 || { apt-get update -qq && apt-get install -qq --no-install-recommends $1; }
fetch_torch = python cmake/fetch_torch.py $(OUT)/torch-$@ --versions $(TORCH) --python-version 3.12 --platform $1
conda_for = rm -rf $(@D) && "$(INSTALLER)" create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge --platform
cmake_for = cmake -G Ninja --log-level=WARNING --toolchain "$(CURDIR)/$(HERE)/$1.cmake"
# Configures the project with the toolchain file of the target's name, and builds it.
build = $(call cmake_for,$@) -B $(OUT)/$@ $1 && cmake --build $(OUT)/$@ -- -k 0

.PHONY: windows-core msvc macos windows-python linux-arm wine

windows-core: $(OUT)/include $(OUT)/googletest/done wine
	$(call build,-DANYGPU_TESTS=ON -DANYGPU_TORCH=OFF)
	GALLIVM_PERF=nopt $(HERE)/wine.sh $(OUT)/wine $(OUT)/$@/tests/cpp/anygpu_tests.exe --gtest_brief=1

msvc: $(OUT)/include $(OUT)/zig/done
	$(call fetch_torch,win_amd64)
	$(call build,-DTORCH_ROOT="$(CURDIR)/$(OUT)/torch-$@/$(TORCH)/torch")

macos: $(OUT)/include $(OUT)/macos-sdk/done
	$(call fetch_torch,macosx_14_0_arm64)
	$(call build,-DTORCH_ROOT="$(CURDIR)/$(OUT)/torch-$@/$(TORCH)/torch")

windows-python: export PYTHONPATH := $(OUT)/site-$(TORCH);$(HERE)
windows-python: $(OUT)/python/done $(OUT)/site-$(TORCH)/done wine
	ANYGPU_NATIVE=0 $(WHEELS) $(OUT)/site-$(TORCH) --upgrade --no-deps .
	$(WINDOWS_PYTHON) -m torch_anygpu check --device cpu
	$(WINDOWS_PYTHON) -m pytest -p without_library --collect-only -qq

linux-arm: $(OUT)/include $(OUT)/debian-arm/done
	$(call debian,qemu-user)
	$(call build,-DTORCH_ROOT="$(ARM)/usr")
	cp -r python/torch_anygpu "$(ARM)/usr/lib/python3/dist-packages"
	cp $(OUT)/$@/libanygpu.so $(OUT)/$@/torch_version.txt "$(ARM)/usr/lib/python3/dist-packages/torch_anygpu"
	ANYGPU_STRICT=1 VK_DRIVER_FILES="$$(echo "$(ARM)"/usr/share/vulkan/icd.d/lvp_icd*.json)" qemu-aarch64 -cpu cortex-a76 -L "$(ARM)" \
		-E LD_LIBRARY_PATH="$(ARM_LIBRARIES):$(ARM_LIBRARIES)/blas:$(ARM_LIBRARIES)/lapack" \
		"$(ARM)/usr/bin/python3" -I $(HERE)/train.py

wine:
	$(call debian,wine wine64 xvfb xauth libvulkan1)

# The environment's other headers are for Linux.
$(OUT)/include:
	mkdir $@
	ln -s $(addprefix ../tools/include/,vulkan vk_video spirv) $@

$(OUT)/zig/done:
	$(WHEELS) $(@D) ziglang==0.16.0
	touch $@

$(OUT)/googletest/done: $(OUT)/zig/done
	$(call debian,googletest)
	$(call cmake_for,windows-core) -S /usr/src/googletest -B $(@D)/build -DBUILD_GMOCK=OFF --install-prefix "$(CURDIR)/$(@D)"
	cmake --build $(@D)/build --target install
	touch $@

# PyTorch uses the system's libc++. The exports of LLVM 16's stand for those of macOS 14's.
$(OUT)/macos-sdk/done: $(OUT)/zig/done
	export CONDA_OVERRIDE_OSX=14 && $(conda_for) osx-arm64 libcxx=16
	mkdir -p $(@D)/usr/lib
	cp $(OUT)/zig/ziglang/lib/libc/darwin/libSystem.tbd $(@D)/usr/lib
	sed "s/@SYMBOLS@/$$(llvm-nm --extern-only --defined-only --just-symbol-name $(@D)/lib/libc++.1.dylib | cut -d' ' -f1 | paste -sd,)/" \
		$(HERE)/libc++.tbd.in > $(@D)/usr/lib/libc++.tbd
	touch $@

# Rust's libraries, such as safetensors, take random numbers from a DLL that Wine 8 lacks.
$(OUT)/python/done:
	export CONDA_OVERRIDE_WIN=10 && $(conda_for) win-64 python=3.12 vc14_runtime
	llvm-lib /machine:x64 /llvmlibempty /out:$(@D)/empty.lib
	lld-link /dll /noentry /machine:x64 /export:ProcessPrng=advapi32.SystemFunction036 /out:$(@D)/bcryptprimitives.dll $(@D)/empty.lib
	touch $@

# pip would add PyTorch's dependencies for Linux.
$(OUT)/site-%/done: $(HERE)/requirements.txt
	rm -rf $(@D)
	$(WHEELS) $(@D) --platform win_amd64 --python-version 3.12 --no-deps "torch==$*.*"
	$(WHEELS) $(@D) --platform win_amd64 --python-version 3.12 --requirement $<
	touch $@

$(OUT)/debian-arm/done:
	rm -rf $(@D)
	tools/unpack_debian.sh $(@D) arm64 python3-torch python3-tqdm libtorch-dev libfmt-dev mesa-vulkan-drivers libstdc++-15-dev
	ln -s usr/lib $(@D)/lib
	touch $@
