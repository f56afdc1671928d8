# What the toolchain files share. They use the tools that Makefile has put in build/platforms.
cmake_path(SET PLATFORMS NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../build/platforms)
set(LLVM ${PLATFORMS}/tools)
set(ZIG ${PLATFORMS}/zig/ziglang)

set(CMAKE_CXX_COMPILER ${LLVM}/bin/clang --driver-mode=g++ --no-default-config)
set(CMAKE_AR ${LLVM}/bin/llvm-ar)
set(CMAKE_RANLIB ${LLVM}/bin/llvm-ranlib)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_CXX_FLAGS_INIT "-O0 -DNDEBUG")
set(VULKAN_INCLUDE ${PLATFORMS}/include CACHE PATH "")
set(SPIRV_INCLUDE ${PLATFORMS}/include CACHE PATH "")

# Compiles against Zig's copies of the headers of libc++ and of a system's C library.
function(use_headers_of_zig libc)
  set(flags -nostdinc -Wno-nullability-completeness)
  foreach(folder ${ZIG}/lib/libcxx/include ${ZIG}/lib/libcxxabi/include ${LLVM}/lib/clang/22/include ${ZIG}/lib/libc/include/${libc})
    list(APPEND flags -isystem "\"${folder}\"")
  endforeach()
  # That libc++ has no file of settings.
  set(features THREADS MONOTONIC_CLOCK TERMINAL FILESYSTEM RANDOM_DEVICE LOCALIZATION UNICODE WIDE_CHARACTERS)
  list(TRANSFORM features PREPEND HAS_)
  foreach(setting ${features} ${ARGN} ABI_VERSION=1 ABI_NAMESPACE=__1 PSTL_BACKEND_SERIAL HAS_MUSL_LIBC=0
                  HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE)
    list(APPEND flags -D_LIBCPP_${setting})
  endforeach()
  list(JOIN flags " " flags)
  set(CMAKE_CXX_FLAGS_INIT "${CMAKE_CXX_FLAGS_INIT} ${flags}" PARENT_SCOPE)
endfunction()
