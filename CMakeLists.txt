cmake_minimum_required(VERSION 3.25)
project(anygpu LANGUAGES CXX)

option(ANYGPU_TESTS "Build the C++ tests" OFF)
option(ANYGPU_SANITIZE "Build only the layers below PyTorch, with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(MSVC)
  add_compile_options(/bigobj /utf-8 /Zc:preprocessor)
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS)
else()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  # SmallVector copies its unused room on purpose.
  add_compile_options(-Wall $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<PLATFORM_ID:Linux>:-fno-plt>)
endif()
if(ANYGPU_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_path(VULKAN_INCLUDE vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include REQUIRED)
find_path(SPIRV_INCLUDE spirv/unified1/spirv.hpp HINTS $ENV{VULKAN_SDK}/include REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/lang/*.cpp src/math/*.cpp src/kernels/*.cpp src/ops/*.cpp src/vulkan/*.cpp src/queue/*.cpp)
add_library(anygpu_core STATIC ${core_sources})
# Each of these folders is compiled as one file, which halves its time and lets a launch's many small calls be inlined.
set_target_properties(anygpu_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder lang math queue vulkan)
  file(GLOB_RECURSE sources src/${folder}/*.cpp)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()
# The macros of <windows.h> would rename Vulkan's functions in the files after it.
set_source_files_properties(src/vulkan/loader.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION "${WIN32}")
target_include_directories(anygpu_core PUBLIC src)
target_precompile_headers(anygpu_core PRIVATE src/standard.h)
target_include_directories(anygpu_core SYSTEM PUBLIC ${VULKAN_INCLUDE} ${SPIRV_INCLUDE})
target_link_libraries(anygpu_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(ANYGPU_TESTS)
  add_subdirectory(tests/cpp)
endif()
if(ANYGPU_SANITIZE)
  return()
endif()

if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/torch_requirement.py
    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
include(cmake/TorchFiles.cmake)

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
# PyTorch can be built without torch.distributed, and its headers do not say so.
file(STRINGS ${TORCH_ROOT}/share/cmake/Caffe2/Caffe2Targets.cmake torch_has_distributed REGEX USE_DISTRIBUTED)
if(NOT torch_has_distributed)
  list(FILTER torch_sources EXCLUDE REGEX /distributed.cpp$)
endif()
# c10d's header declares global names.
set_source_files_properties(src/torch/distributed.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_library(anygpu SHARED ${torch_sources})
target_include_directories(anygpu SYSTEM BEFORE PRIVATE ${TORCH_INCLUDE})
# Kineto's headers stay in the Python package where conda-forge moves the others.
target_include_directories(anygpu SYSTEM PRIVATE ${TORCH_ROOT}/include)
target_include_directories(anygpu PRIVATE include)
target_compile_definitions(anygpu PRIVATE ANYGPU_BUILDING)
target_compile_features(anygpu INTERFACE cxx_std_20)
target_precompile_headers(anygpu PRIVATE src/torch/aten.h)
# Each file spends seconds on ATen's templates, so several are compiled as one.
set_target_properties(anygpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)
# These files are mostly PyTorch's templates, and take twice as long at -O2.
target_compile_options(anygpu PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O1>)
target_link_libraries(anygpu PRIVATE anygpu_core ${TORCH_CPU} ${TORCH_C10})
set_target_properties(anygpu PROPERTIES PREFIX lib INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../torch/lib)

file(WRITE ${CMAKE_BINARY_DIR}/torch_version.txt ${TORCH_MINOR_VERSION})
configure_file(cmake/anygpuConfig.cmake.in anygpuConfig.cmake @ONLY)
install(TARGETS anygpu EXPORT anygpuTargets DESTINATION torch_anygpu INCLUDES DESTINATION torch_anygpu/include)
install(EXPORT anygpuTargets NAMESPACE anygpu:: DESTINATION torch_anygpu/cmake)
install(FILES ${CMAKE_BINARY_DIR}/anygpuConfig.cmake cmake/TorchFiles.cmake DESTINATION torch_anygpu/cmake)
install(FILES ${CMAKE_BINARY_DIR}/torch_version.txt DESTINATION torch_anygpu)
install(DIRECTORY include web DESTINATION torch_anygpu PATTERN package EXCLUDE)
