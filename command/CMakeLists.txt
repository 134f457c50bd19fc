find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS data/*.cc)
add_library(ortt_data STATIC ${sources})
ortt_expose_folder(ortt_data tools)
ortt_compile_in_batches(ortt_data)
target_link_libraries(ortt_data PUBLIC ortt_on_device PRIVATE miniz::miniz)

file(GLOB sources CONFIGURE_DEPENDS command/*.cc)
add_executable(ortt_command ${sources})
set_target_properties(ortt_command PROPERTIES OUTPUT_NAME ortt)
ortt_compile_in_batches(ortt_command)
target_link_libraries(ortt_command PRIVATE ortt_data CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(ortt_command PRIVATE ORTT_VERSION="${PROJECT_VERSION}")
# Little of its time is its own, and it compiles much faster this way.
target_compile_options(ortt_command PRIVATE -O0)

ortt_install(ortt_command bin lib/ortt cpp)
if(ORTT_PYTHON)
  ortt_install(ortt_command onnxruntime_training/_bin onnxruntime_training/_libs python)
endif()

if(ORTT_TESTS)
  add_executable(ortt_bench_steps bench_steps.cc)
  target_link_libraries(ortt_bench_steps PRIVATE ortt_data)
  # The tests build the example against the installed package. This is for clang-tidy.
  add_library(ortt_example OBJECT EXCLUDE_FROM_ALL ../examples/digits_cpp/digits.cc)
  target_include_directories(ortt_example PRIVATE ../api/include)
endif()
