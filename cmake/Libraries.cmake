# pip's build includes this first. It may start from a bare clone or an sdist, where nothing has set
# up the C++ libraries yet. As with make, the environment variable DEPS names a prefix that has them.
if(DEFINED ENV{DEPS})
  file(REAL_PATH "$ENV{DEPS}" prefix BASE_DIRECTORY "${CMAKE_SOURCE_DIR}")
  list(PREPEND CMAKE_PREFIX_PATH "${prefix}")
endif()
execute_process(COMMAND make deps WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}" COMMAND_ERROR_IS_FATAL ANY)
