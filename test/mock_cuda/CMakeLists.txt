# A stand-in for a CUDA card, which a test preloads. It is written against NVIDIA's headers, from
# torch's wheels or from a toolkit. Without them it is not built, and its tests fail.
if(ORTT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
endif()
find_path(CUDA_HEADERS cublas_v2.h
  HINTS "${Python_SITELIB}/nvidia/cu13/include" PATHS /usr/local/cuda/include)
if(NOT CUDA_HEADERS)
  return()
endif()

add_library(ortt_mock_cuda SHARED card.cc cublas.cc cublas_lt.cc driver.cc graphs.cc queue.cc runtime.cc)
set_target_properties(ortt_mock_cuda PROPERTIES CXX_VISIBILITY_PRESET default OUTPUT_NAME cuda
  SUFFIX .so.1)
ortt_expose_folder(ortt_mock_cuda test)
ortt_compile_in_batches(ortt_mock_cuda)
target_include_directories(ortt_mock_cuda SYSTEM PRIVATE "${CUDA_HEADERS}")
target_link_libraries(ortt_mock_cuda PRIVATE ${CMAKE_DL_LIBS})
