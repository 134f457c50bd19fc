find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_executable(ortt_test ${sources})
ortt_expose_folder(ortt_test test)
target_link_libraries(ortt_test PRIVATE ortt_data ONNX::onnx protobuf::libprotobuf GTest::gmock GTest::gtest_main)
gtest_discover_tests(ortt_test)
