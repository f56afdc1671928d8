# Windows with MinGW's ABI, for which Zig brings a runtime. PyTorch has MSVC's, so only the core can be linked.
include(${CMAKE_CURRENT_LIST_DIR}/common.cmake)
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_CXX_COMPILER ${ZIG}/zig c++ -target x86_64-windows-gnu)
string(APPEND CMAKE_CXX_FLAGS_INIT " -g0 -fno-sanitize=all -Xclang -fno-cxx-modules -Wno-nullability-completeness -Qunused-arguments")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(GTest_DIR ${PLATFORMS}/googletest/lib/cmake/GTest CACHE PATH "")
