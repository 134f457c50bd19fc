# Each layer's include path shows only its own folder and those of the layers below it, so an
# include that goes the wrong way does not compile.
function(ortt_expose_folder target folder)
  set(root "${PROJECT_BINARY_DIR}/include/${folder}")
  file(MAKE_DIRECTORY "${root}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${root}/${folder}" SYMBOLIC)
  target_include_directories(${target} PUBLIC "${root}")
endfunction()

# The static library ortt_<folder>, from every source file in the folder.
function(ortt_layer folder)
  cmake_parse_arguments(LAYER "" "ABOVE" "" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*.cc")
  add_library(ortt_${folder} STATIC ${sources})
  ortt_expose_folder(ortt_${folder} ${folder})
  if(LAYER_ABOVE)
    target_link_libraries(ortt_${folder} PUBLIC ortt_${LAYER_ABOVE})
  endif()
endfunction()
