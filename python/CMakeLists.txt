find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)
find_package(dlpack REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
pybind11_add_module(_C MODULE NO_EXTRAS ${sources})
ortt_expose_folder(_C python)
target_link_libraries(_C PRIVATE ortt_on_device dlpack::dlpack)
target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
ortt_install(_C onnxruntime_training onnxruntime_training/_libs python)
