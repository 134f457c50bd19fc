find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)
find_package(dlpack REQUIRED)
find_program(PATCHELF patchelf REQUIRED)

pybind11_add_module(_C MODULE NO_EXTRAS dlpack.cc interpreter.cc module.cc operators.cc)
ortt_expose_folder(_C python)
target_link_libraries(_C PRIVATE ortt_api dlpack::dlpack)
target_link_options(_C PRIVATE "LINKER:--as-needed" "LINKER:--exclude-libs,ALL")

cmake_path(GET dnnl_DIR PARENT_PATH cmake_folder)
cmake_path(GET cmake_folder PARENT_PATH library_folder)
install(CODE "
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    \"${Python_EXECUTABLE}\" \"${PROJECT_SOURCE_DIR}/tools/bundle.py\" --patchelf \"${PATCHELF}\"
    --libraries \"${library_folder}\" \"$<TARGET_FILE:_C>\"
    \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/onnxruntime_training\")"
  COMPONENT python)
