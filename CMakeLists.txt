cmake_minimum_required(VERSION 3.25)
project(anygpu LANGUAGES CXX)

option(ANYGPU_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# SmallVector copies its unused room on purpose.
add_compile_options(-Wall $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<PLATFORM_ID:Linux>:-fno-plt>)

# Torch's own CMake package needs the CUDA toolkit for CUDA builds of PyTorch, so its files are found directly.
if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_path(TORCH_INCLUDE torch/library.h HINTS ${TORCH_ROOT}/include REQUIRED)
find_library(TORCH_CPU torch_cpu HINTS ${TORCH_ROOT}/lib REQUIRED)
find_library(TORCH_C10 c10 HINTS ${TORCH_ROOT}/lib REQUIRED)
find_path(VULKAN_INCLUDE vulkan/vulkan_core.h REQUIRED)
find_path(SPIRV_INCLUDE spirv/unified1/spirv.hpp REQUIRED)
find_package(Threads REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS src/lang/*.cpp src/math/*.cpp src/kernels/*.cpp src/vulkan/*.cpp src/queue/*.cpp)
add_library(anygpu_core STATIC ${core_sources})
target_include_directories(anygpu_core PUBLIC src)
target_include_directories(anygpu_core SYSTEM PUBLIC ${VULKAN_INCLUDE} ${SPIRV_INCLUDE})
target_link_libraries(anygpu_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
add_library(anygpu SHARED ${torch_sources})
target_include_directories(anygpu SYSTEM BEFORE PRIVATE ${TORCH_INCLUDE})
target_compile_definitions(anygpu PRIVATE AT_PER_OPERATOR_HEADERS)
target_precompile_headers(anygpu PRIVATE src/torch/aten.h)
# These files are mostly PyTorch's templates, and take twice as long at -O2.
target_compile_options(anygpu PRIVATE -O1)
target_link_libraries(anygpu PRIVATE anygpu_core ${TORCH_CPU} ${TORCH_C10})
install(TARGETS anygpu LIBRARY DESTINATION torch_anygpu)

if(ANYGPU_TESTS)
  add_subdirectory(tests/cpp)
endif()
