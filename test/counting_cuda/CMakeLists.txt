# A card that counts its work and does none, which `benchmarks/bench.py --count` preloads. It is
# built on the mock's memory and runtime, and needs the same headers.
if(NOT CUDA_HEADERS)
  return()
endif()

add_library(ortt_counting_cuda SHARED cublas.cc driver.cc queue.cc tally.cc
  ../mock_cuda/card.cc ../mock_cuda/runtime.cc)
set_target_properties(ortt_counting_cuda PROPERTIES CXX_VISIBILITY_PRESET default OUTPUT_NAME cuda
  SUFFIX .so.1)
ortt_expose_folder(ortt_counting_cuda test)
ortt_compile_in_batches(ortt_counting_cuda)
target_include_directories(ortt_counting_cuda SYSTEM PRIVATE "${CUDA_HEADERS}")
target_link_libraries(ortt_counting_cuda PRIVATE ${CMAKE_DL_LIBS})
