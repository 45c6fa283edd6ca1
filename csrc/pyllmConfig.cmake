# find_package(pyllm CONFIG) gives the target pyllm::core: pyllm.h, and the library that the Python package itself uses.
get_filename_component(pyllm_PACKAGE_DIR "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
if(NOT TARGET pyllm::core)
  add_library(pyllm::core SHARED IMPORTED)
  set_target_properties(pyllm::core PROPERTIES
    IMPORTED_LOCATION "${pyllm_PACKAGE_DIR}/libpyllm_core${CMAKE_SHARED_LIBRARY_SUFFIX}"
    INTERFACE_INCLUDE_DIRECTORIES "${pyllm_PACKAGE_DIR}/include")
endif()
