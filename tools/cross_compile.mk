# Compiles src/ for macOS and Windows with Zig's clang, against the headers of PyTorch's wheels for them.
# Nothing is linked. For Windows this is MinGW's ABI and libc++, so it says little of MSVC's own front end.
# `make cross-compile` runs this, and gives it PREFIX and TORCH.
ROOT := build/cross
OUT := $(ROOT)/torch-$(TORCH)
ZIG_VERSION := 0.16.0
ZIG := $(ROOT)/zig-$(ZIG_VERSION)/ziglang/zig
INSTALL := "$(PREFIX)/bin/python" -m pip install --quiet --no-deps --no-compile --only-binary :all: --root-user-action=ignore
SOURCES := $(shell find src -name '*.cpp')
export ZIG_GLOBAL_CACHE_DIR := $(CURDIR)/$(ROOT)/cache
export ZIG_LOCAL_CACHE_DIR := $(ZIG_GLOBAL_CACHE_DIR)

FLAGS := -std=c++20 -Xclang -fno-cxx-modules -O0 -g0 -fno-sanitize=all -DNDEBUG -Wall -Wno-nullability-completeness \
	-Wno-unused-command-line-argument -Isrc -isystem $(ROOT)/include
TORCH_FLAGS := -Iinclude -DANYGPU_BUILDING
# The header's inline functions are then left out of every object, which saves time.
PRECOMPILE := -x c++-header -fpch-instantiate-templates -fpch-codegen -Xclang -fno-pch-timestamp

macos_WHEEL := macosx_14_0_arm64
macos_FLAGS := -target aarch64-macos.14.0
windows_WHEEL := win_amd64
# A DLL cannot export a thread's variable. C10_IPHONE only selects the way around that which MSVC takes.
windows_FLAGS := -target x86_64-windows-gnu -DNOMINMAX -DC10_IPHONE

.DELETE_ON_ERROR:
.PHONY: all macos windows
all: macos windows

$(ZIG):
	$(INSTALL) --upgrade --target $(ROOT)/zig-$(ZIG_VERSION) ziglang==$(ZIG_VERSION)

# The environment's other headers are for Linux.
$(ROOT)/include:
	mkdir -p $@
	ln -s $(foreach name,vulkan vk_video spirv,"$(PREFIX)/include/$(name)") $@

$(OUT)/%/include:
	$(INSTALL) --upgrade --target $(@D)/wheel --platform $($*_WHEEL) "torch==$(TORCH).*"
	mv $(@D)/wheel/torch/include $@
	rm -rf $(@D)/wheel

define compile
@echo "$1: $<"
@mkdir -p $(@D)
@$(ZIG) c++ $($1_FLAGS) $(FLAGS) $2 -MD -MP -MF $@.d -c $< -o $@
endef

define platform
$1_TORCH := $(TORCH_FLAGS) -isystem $(OUT)/$1/include
$1_OBJECTS := $(SOURCES:%.cpp=$(OUT)/$1/%.o)

$1: $$($1_OBJECTS)
	@echo "$1: all $(words $(SOURCES)) files compile"

$(OUT)/$1/aten.pch: src/torch/aten.h tools/cross_compile.mk | $(ZIG) $(ROOT)/include $(OUT)/$1/include
	$$(call compile,$1,$$($1_TORCH) $(PRECOMPILE))

$(OUT)/$1/src/torch/%.o: src/torch/%.cpp $(OUT)/$1/aten.pch
	$$(call compile,$1,$$($1_TORCH) -include-pch $(OUT)/$1/aten.pch)

$(OUT)/$1/%.o: %.cpp tools/cross_compile.mk | $(ZIG) $(ROOT)/include
	$$(call compile,$1)

-include $$($1_OBJECTS:=.d)
endef

$(foreach name,macos windows,$(eval $(call platform,$(name))))
