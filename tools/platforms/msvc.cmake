# Windows with MSVC's ABI, as PyTorch is built. Microsoft's C++ library is not free to fetch, so libc++ over MinGW's
# headers stands in for it, and nothing can be linked.
include(${CMAKE_CURRENT_LIST_DIR}/common.cmake)
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_CXX_COMPILER_TARGET x86_64-pc-windows-msvc)
use_headers_of_zig(any-windows-any HAS_VENDOR_AVAILABILITY_ANNOTATIONS=0 DISABLE_VISIBILITY_ANNOTATIONS)
string(APPEND CMAKE_CXX_FLAGS_INIT
  " -fno-ms-compatibility -fms-extensions -fno-delayed-template-parsing"
  # The stand-in needs to see MinGW's compiler. msvc.h then takes this back.
  " -fgnuc-version=4.2.1 -U_MSC_VER -U_MSC_FULL_VER -U_MSC_EXTENSIONS"
  " -D__MINGW32__ -D__MINGW64__ -D__MSVCRT__ -D__MSVCRT_VERSION__=0xE00 -D__SEH__"
  # What GCC and clang allow, and MSVC does not.
  " -Werror=gnu -Werror=c99-extensions -Werror=c99-designator -Werror=reorder-init-list -Werror=vla -Werror=c++23-extensions")
add_compile_options("SHELL:-include \"${CMAKE_CURRENT_LIST_DIR}/msvc.h\"")
set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_CURRENT_LIST_DIR}/no_linking.cmake)
