find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(anygpu_tests ${test_sources})
target_link_libraries(anygpu_tests PRIVATE anygpu_core GTest::gtest_main)

add_executable(print_web_kernel print_web_kernel.cpp)
target_link_libraries(print_web_kernel PRIVATE anygpu_core)
