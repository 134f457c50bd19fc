find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3 CONFIG REQUIRED)
find_package(dlpack REQUIRED)

# The module uses Python's stable ABI, so one build serves 3.11 and every later version. What
# differs between versions is in the package nanobind-backend.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_C BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend
  STABLE_ABI_VERSION 3.11 NB_DOMAIN ortt NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
ortt_expose_folder(_C python)
ortt_compile_in_batches(_C)
target_link_libraries(_C PRIVATE ortt_on_device dlpack::dlpack)
target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
ortt_install(_C onnxruntime_training onnxruntime_training/_libs python)
