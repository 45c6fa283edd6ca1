cmake_minimum_required(VERSION 3.22)
project(pyllm LANGUAGES C)

option(PYLLM_WERROR "Treat compiler warnings as errors" OFF)
option(PYLLM_PYTHON "Build the extension modules, or else the tests in C" ON)
option(PYLLM_CUDA_EMULATOR "For tests: build the CUDA sources for an emulator too" OFF)
set(PYLLM_SIMDE "" CACHE PATH "For tests: the folder that holds simde/, to build the AVX-512 kernels for AVX2 too")
set(PYLLM_SANITIZERS "" CACHE STRING "For tests: what -fsanitize= is to get")
set(PYLLM_ONLY_INSTRUCTION_SET "" CACHE STRING "For a quick build: the one to compile beside the portable kernels")

set(CMAKE_C_STANDARD 17)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(warnings -Wall -Wextra -Wshadow $<$<BOOL:${PYLLM_WERROR}>:-Werror>)

if(PYLLM_SANITIZERS)
  add_compile_options(-fsanitize=${PYLLM_SANITIZERS} -fno-sanitize-recover=all -g1 -DSANITIZED)
  add_link_options(-fsanitize=${PYLLM_SANITIZERS})
endif()

add_subdirectory(csrc)
if(NOT PYLLM_PYTHON)
  find_package(Threads REQUIRED)
  add_executable(check_kernels tests/native/check_kernels.c)
  target_link_libraries(check_kernels PRIVATE pyllm_core core_settings m)
  add_executable(check_pool tests/native/check_pool.c csrc/base/pool.c csrc/base/machine.c csrc/base/status.c)
  target_link_libraries(check_pool PRIVATE core_settings Threads::Threads m)
  add_subdirectory(fuzz/graph)
  return()
endif()

enable_language(CXX)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_graph NO_EXTRAS csrc/bind/weights.cpp csrc/bind/tensors.cpp csrc/bind/ops.cpp)
target_compile_options(_graph PRIVATE ${warnings} -Os)

file(GLOB runtime_sources CONFIGURE_DEPENDS pyllm/_runtime/*)
add_custom_command(
  OUTPUT runtime.c
  COMMAND Python::Interpreter -m cython --module-name pyllm._runtime -I ${PROJECT_SOURCE_DIR}/pyllm/_runtime
          ${PROJECT_SOURCE_DIR}/pyllm/_runtime/runtime.pyx -o runtime.c
  DEPENDS ${runtime_sources}
  VERBATIM)
Python_add_library(_runtime MODULE WITH_SOABI runtime.c)
target_compile_options(_runtime PRIVATE -O2)

foreach(module _graph _runtime)
  target_link_libraries(${module} PRIVATE pyllm_core)
  set_target_properties(${module} PROPERTIES INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
endforeach()

install(TARGETS pyllm_core _graph _runtime LIBRARY DESTINATION pyllm)
install(FILES csrc/include/pyllm.h DESTINATION pyllm/include)
install(FILES csrc/pyllmConfig.cmake DESTINATION pyllm/cmake)

include(csrc/cuda/optional.cmake)
if(PYLLM_CUDA_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
