include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/test/(counting_cuda|mock_cuda|small)/|/test/fuzz/(fuzzer|mutator)[.]cc")
if(ORTT_SMALL)  # The fuzzer's cases need the command's readers.
  list(FILTER sources EXCLUDE REGEX "/test/fuzz/")
endif()
add_executable(ortt_test ${sources})
ortt_expose_folder(ortt_test test)
ortt_compile_in_batches(ortt_test)
# Little of the tests' time is their own, and they compile much faster this way.
target_compile_options(ortt_test PRIVATE -O0)
target_link_libraries(ortt_test PRIVATE ortt_c_api ortt_onnx GTest::gmock_main)
target_compile_definitions(ortt_test PRIVATE ORTT_TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
gtest_discover_tests(ortt_test DISCOVERY_TIMEOUT 60)

# The full build has it only for clang-tidy.
add_executable(ortt_run_models small/run_models.cc)
set_target_properties(ortt_run_models PROPERTIES EXCLUDE_FROM_ALL ${is_full})
target_link_libraries(ortt_run_models PRIVATE ortt_api)

if(ORTT_SMALL)
  return()
endif()
target_link_libraries(ortt_test PRIVATE ortt_data)

# Only a sanitized build can link it. In any other it is here for clang-tidy.
add_executable(ortt_fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cc fuzz/mutator.cc fuzz/targets.cc
  sanitizer_options.cc)
ortt_expose_folder(ortt_fuzzer test)
target_link_libraries(ortt_fuzzer PRIVATE ortt_data ortt_onnx)
target_link_options(ortt_fuzzer PRIVATE -fsanitize=fuzzer)

if(ORTT_GPU)
  add_subdirectory(mock_cuda)
  add_subdirectory(counting_cuda)
endif()
