find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(anygpu_tests ${test_sources})
target_link_libraries(anygpu_tests PRIVATE anygpu_core GTest::gtest_main)
# An expression keeps Visual Studio from adding a folder for the configuration.
set_target_properties(anygpu_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY $<1:${CMAKE_CURRENT_BINARY_DIR}>)
# CTest runs several at once. Without the folder, lavapipe crashes in one of two processes that start together.
enable_testing()
include(GoogleTest)
gtest_discover_tests(anygpu_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                     PROPERTIES ENVIRONMENT_MODIFICATION XDG_RUNTIME_DIR=set:${CMAKE_CURRENT_BINARY_DIR})

# Only WebAssembly runs these. This target lists them for clang-tidy.
file(GLOB web_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/web/*.cpp)
add_library(anygpu_web OBJECT EXCLUDE_FROM_ALL ${web_sources})
target_link_libraries(anygpu_web PRIVATE anygpu_core)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  foreach(loader mock_loader dry_loader)
    add_library(${loader} SHARED ${loader}.cpp)
    target_include_directories(${loader} SYSTEM PRIVATE ${VULKAN_INCLUDE} ${SPIRV_INCLUDE})
    target_link_libraries(${loader} PRIVATE ${CMAKE_DL_LIBS})
    set_target_properties(${loader} PROPERTIES OUTPUT_NAME vulkan SOVERSION 1 CXX_VISIBILITY_PRESET default
                          LIBRARY_OUTPUT_DIRECTORY ${loader})
  endforeach()
  add_library(xpu_stubs SHARED xpu_stubs.cpp)
  target_link_libraries(xpu_stubs PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(xpu_stubs PROPERTIES CXX_VISIBILITY_PRESET default)
endif()
