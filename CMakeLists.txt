cmake_minimum_required(VERSION 3.25)
project(anygpu LANGUAGES CXX)

option(ANYGPU_TESTS "Build the C++ tests" OFF)
option(ANYGPU_TORCH "Build the library for PyTorch, and not only the layers below it" ON)
option(ANYGPU_SANITIZE "Build only the layers below PyTorch, with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(ANYGPU_MOLTENVK "" CACHE PATH "An unpacked release of MoltenVK, which the package then carries")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(WIN32)
  # Without the last, a mutex crashes under an older msvcp140.dll than the compiler's.
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
endif()
if(MSVC)
  add_compile_options(/bigobj /utf-8 /Zc:preprocessor /MP)
else()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  # SmallVector copies its unused room on purpose.
  add_compile_options(-Wall $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<PLATFORM_ID:Linux>:-fno-plt>)
endif()
if(ANYGPU_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

set(header_folders $ENV{VULKAN_SDK}/include $ENV{CONDA_PREFIX}/Library/include)
find_path(VULKAN_INCLUDE vulkan/vulkan_core.h HINTS ${header_folders} REQUIRED)
find_path(SPIRV_INCLUDE spirv/unified1/spirv.hpp HINTS ${header_folders} REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/lang/*.cpp src/math/*.cpp src/kernels/*.cpp src/ops/*.cpp src/triton/*.cpp src/vulkan/*.cpp src/queue/*.cpp)
add_library(anygpu_core STATIC ${core_sources})
# Each of these folders is compiled as one file, which halves its time and lets a launch's many small calls be inlined.
set_target_properties(anygpu_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder lang math triton queue vulkan)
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
if(ANYGPU_SANITIZE OR NOT ANYGPU_TORCH)
  return()
endif()

if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/torch_requirement.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    OUTPUT_VARIABLE TORCH_ROOT ENCODING UTF-8 OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
# c10d's header declares global names.
set_source_files_properties(src/torch/distributed.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The library for the PyTorch in TORCH_ROOT. The first goes in the package's folder, and each other in torch-VERSION below it.
function(add_library_for TORCH_ROOT)
  include(cmake/TorchFiles.cmake)
  set(target anygpu)
  set(folder "")
  set(package $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  if(TARGET anygpu)
    set(target anygpu-${TORCH_MINOR_VERSION})
    set(folder /torch-${TORCH_MINOR_VERSION})
    string(APPEND package /..)
  endif()
  # PyTorch can be built without torch.distributed, and its headers do not say so.
  cmake_path(GET TORCH_CPU PARENT_PATH libraries)  # where Debian keeps the file that does
  find_file(torch_targets cmake/Caffe2/Caffe2Targets.cmake PATHS ${TORCH_ROOT}/share ${libraries} NO_DEFAULT_PATH NO_CACHE REQUIRED)
  file(STRINGS ${torch_targets} torch_has_distributed REGEX USE_DISTRIBUTED)
  if(NOT torch_has_distributed)
    list(FILTER torch_sources EXCLUDE REGEX /distributed.cpp$)
  endif()

  add_library(${target} SHARED ${torch_sources})
  target_include_directories(${target} SYSTEM BEFORE PRIVATE ${TORCH_INCLUDE})
  # Kineto's headers stay in the Python package where conda-forge moves the others.
  target_include_directories(${target} SYSTEM PRIVATE ${TORCH_ROOT}/include)
  target_include_directories(${target} PRIVATE include)
  target_compile_definitions(${target} PRIVATE ANYGPU_BUILDING)
  target_compile_features(${target} INTERFACE cxx_std_20)
  target_precompile_headers(${target} PRIVATE src/torch/aten.h)
  # Each file spends seconds on ATen's templates, so several are compiled as one.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 5)
  # These files are mostly PyTorch's templates, and take twice as long at -O2.
  target_compile_options(${target} PRIVATE $<$<AND:$<CONFIG:Release>,$<NOT:$<CXX_COMPILER_ID:MSVC>>>:-O1>)
  target_link_libraries(${target} PRIVATE anygpu_core ${TORCH_CPU} ${TORCH_C10})
  set_target_properties(${target} PROPERTIES PREFIX lib OUTPUT_NAME anygpu EXPORT_NAME anygpu
    LIBRARY_OUTPUT_DIRECTORY .${folder} RUNTIME_OUTPUT_DIRECTORY .${folder} ARCHIVE_OUTPUT_DIRECTORY .${folder}
    INSTALL_RPATH "${package}/../torch/lib;$<$<PLATFORM_ID:Darwin>:${package}>")  # the second is for MoltenVK

  file(WRITE ${CMAKE_BINARY_DIR}${folder}/torch_version.txt ${TORCH_MINOR_VERSION})
  install(FILES ${CMAKE_BINARY_DIR}${folder}/torch_version.txt DESTINATION torch_anygpu${folder})
  install(TARGETS ${target} EXPORT ${target} DESTINATION torch_anygpu${folder} INCLUDES DESTINATION torch_anygpu/include)
  install(EXPORT ${target} NAMESPACE anygpu:: FILE torch-${TORCH_MINOR_VERSION}.cmake DESTINATION torch_anygpu/cmake)
  set(TORCH_VERSIONS ${TORCH_VERSIONS} ${TORCH_MINOR_VERSION} PARENT_SCOPE)
endfunction()

foreach(root IN LISTS TORCH_ROOT)
  add_library_for("${root}")
endforeach()

list(JOIN TORCH_VERSIONS ", " TORCH_VERSIONS)
configure_file(cmake/anygpuConfig.cmake.in anygpuConfig.cmake @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/anygpuConfig.cmake cmake/TorchFiles.cmake DESTINATION torch_anygpu/cmake)
install(DIRECTORY include web DESTINATION torch_anygpu PATTERN package EXCLUDE)
if(ANYGPU_MOLTENVK)
  install(FILES ${ANYGPU_MOLTENVK}/MoltenVK/dynamic/dylib/macOS/libMoltenVK.dylib DESTINATION torch_anygpu)
  install(FILES ${ANYGPU_MOLTENVK}/LICENSE DESTINATION torch_anygpu RENAME MoltenVK-LICENSE)
endif()
