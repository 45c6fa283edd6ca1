# Adds the CUDA library to the package if it can be built, and a record of how that went. It needs the target
# pyllm_core and a Python interpreter.
set(PYLLM_CUDA "" CACHE STRING "Build the CUDA library: AUTO (the default), ON or OFF")
set(PYLLM_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80 (the default), 86,90 or native")

# The environment's values stay out of the cache, where they would outlast it.
foreach(setting PYLLM_CUDA PYLLM_CUDA_ARCHITECTURES)
  if("${${setting}}" STREQUAL "")
    set(${setting} "$ENV{${setting}}")
  endif()
endforeach()
string(REPLACE ";" "," architectures "${PYLLM_CUDA_ARCHITECTURES}")

set(build_cuda ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/build_cuda.py --switch=${PYLLM_CUDA}
               --architectures=${architectures})
if(CMAKE_CUDA_COMPILER)
  list(APPEND build_cuda --compiler=${CMAKE_CUDA_COMPILER})
endif()
if(PYLLM_WERROR)
  list(APPEND build_cuda --werror)
endif()

# A bad setting is refused before anything is compiled.
execute_process(COMMAND ${build_cuda} RESULT_VARIABLE refused ERROR_VARIABLE reason)
if(refused)
  message(FATAL_ERROR "${reason}")
endif()

set(cuda_folder ${PROJECT_BINARY_DIR}/cuda)
add_custom_target(
  pyllm_cuda ALL
  COMMAND ${build_cuda} --core=$<TARGET_FILE:pyllm_core> --folder=${cuda_folder} --cmake=${CMAKE_COMMAND}
          --generator=${CMAKE_GENERATOR} --make-program=${CMAKE_MAKE_PROGRAM}
  DEPENDS pyllm_core
  USES_TERMINAL VERBATIM)

# Nothing of an earlier build may stay.
install(CODE [[
  set(package "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/pyllm")
  file(REMOVE "${package}/libpyllm_cuda.so" "${package}/cuda_build.json")
]])
install(PROGRAMS ${cuda_folder}/libpyllm_cuda.so DESTINATION pyllm OPTIONAL)
install(FILES ${cuda_folder}/cuda_build.json DESTINATION pyllm)
