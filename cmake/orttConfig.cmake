# The library bundles its dependencies, so there is nothing else to find.
if(NOT TARGET ortt::ortt)
  get_filename_component(_ortt_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(ortt::ortt SHARED IMPORTED)
  set_target_properties(ortt::ortt PROPERTIES
    IMPORTED_LOCATION "${_ortt_root}/lib/libortt.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_ortt_root}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_20)
  unset(_ortt_root)
endif()
