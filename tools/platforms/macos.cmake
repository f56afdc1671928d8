# macOS 14 on Apple silicon, without Apple's SDK. The linker refuses any undefined symbol.
include(${CMAKE_CURRENT_LIST_DIR}/common.cmake)
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER_TARGET arm64-apple-macos14)
set(CMAKE_OSX_SYSROOT ${PLATFORMS}/macos-sdk)
set(CMAKE_INSTALL_NAME_TOOL ${LLVM}/bin/llvm-install-name-tool)
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-fuse-ld=lld -mlinker-version=900 -Wl,-undefined,error")
# So a function that macOS 14's libc++ lacks is an error.
use_headers_of_zig(any-darwin-any HAS_VENDOR_AVAILABILITY_ANNOTATIONS)
