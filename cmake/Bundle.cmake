# Runs at install time. Copies a binary, with the libraries that it needs under private names.
#
# The loader matches libraries by name, and the program that loads ours may bring its own protobuf,
# ONNX or oneDNN, as PyPI's onnx and torch do.

function(_ortt_patch binary)
  execute_process(COMMAND "${PATCHELF}" ${ARGN} "${binary}" OUTPUT_VARIABLE printed
    OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\n" ";" printed "${printed}")
  set(printed "${printed}" PARENT_SCOPE)
endfunction()

# Copies `source` to `target`, and its dependencies in the folder LIBRARIES to `private_folder`.
function(ortt_bundle source target private_folder)
  if(NOT "${source}" IS_NEWER_THAN "${target}")
    return()
  endif()
  cmake_path(GET target PARENT_PATH folder)
  cmake_path(GET target FILENAME name)
  file(MAKE_DIRECTORY "${folder}")
  # A running process may have the old file mapped, so it is replaced, never overwritten.
  set(draft "${target}.partial")
  file(COPY_FILE "${source}" "${draft}")
  file(CHMOD "${draft}" PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE
    WORLD_READ WORLD_EXECUTE)

  set(from_system libgcc_s.so.1 libz.so.1)
  # oneDNN needs a symbol that an older system's libstdc++, which may be loaded already, lacks.
  if(NOT name MATCHES "dnnl")
    list(APPEND from_system libstdc++.so.6)
  endif()
  set(renames)
  _ortt_patch("${draft}" --print-needed)
  foreach(needed IN LISTS printed)
    if(needed IN_LIST from_system OR NOT EXISTS "${LIBRARIES}/${needed}")
      continue()
    endif()
    # One OpenMP runtime must serve the whole process, so whichever is loaded first is shared.
    set(private "${needed}")
    if(NOT needed STREQUAL "libgomp.so.1")
      string(REGEX REPLACE "^lib(.*)" "libortt_\\1" private "${needed}")
      list(APPEND renames --replace-needed "${needed}" "${private}")
    endif()
    ortt_bundle("${LIBRARIES}/${needed}" "${private_folder}/${private}" "${private_folder}")
  endforeach()
  if(renames)
    _ortt_patch("${draft}" ${renames})
  endif()
  if(name MATCHES "\\.so")
    _ortt_patch("${draft}" --set-soname "${name}")
  endif()
  cmake_path(RELATIVE_PATH private_folder BASE_DIRECTORY "${folder}" OUTPUT_VARIABLE relative)
  _ortt_patch("${draft}" --set-rpath "$ORIGIN/${relative}")
  file(RENAME "${draft}" "${target}")
endfunction()
