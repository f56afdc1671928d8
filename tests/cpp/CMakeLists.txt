find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(anygpu_tests ${test_sources})
target_link_libraries(anygpu_tests PRIVATE anygpu_core GTest::gtest_main)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_library(mock_loader SHARED mock_loader.cpp)
  target_include_directories(mock_loader SYSTEM PRIVATE ${VULKAN_INCLUDE})
  target_link_libraries(mock_loader PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(mock_loader PROPERTIES OUTPUT_NAME vulkan SOVERSION 1 CXX_VISIBILITY_PRESET default
                        LIBRARY_OUTPUT_DIRECTORY mock_loader)
endif()
