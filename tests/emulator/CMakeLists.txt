# The CUDA backend's unchanged sources, compiled for the CPU against an emulator.
#
#   include/  what stands in for the toolkit's header and for ptx.cuh
#   device/   threads, memory and instructions
#   runtime/  the runtime's calls, and the controls for tests
#   planted/  kernels for the emulator's own tests
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "The CUDA emulator needs g++ 12 or later")
endif()

add_library(emulator_settings INTERFACE)
target_include_directories(emulator_settings INTERFACE include)
# Fortified, longjmp refuses to change stacks, and memcpy goes by another name than the one that is checked.
target_compile_options(emulator_settings INTERFACE -O2 -g1 -U_FORTIFY_SOURCE -Wno-missing-field-initializers
                                                   -Wno-unknown-pragmas -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_CROSSCOMPILING)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"x86-64-v3\"); }" machine_has_avx2)
  target_compile_options(emulator_settings INTERFACE "$<$<BOOL:${machine_has_avx2}>:-mavx2;-mfma;-mf16c>")
endif()

find_package(Threads REQUIRED)
file(GLOB emulator_sources CONFIGURE_DEPENDS device/*.cpp runtime/*.cpp)
add_library(emulator OBJECT ${emulator_sources})
target_include_directories(emulator PRIVATE .)
target_link_libraries(emulator PRIVATE emulator_settings core_settings)
# Its products are exact, so fusing them changes nothing but the speed.
set_source_files_properties(device/tensor_cores.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast")

# These make kernels call device/access.cpp before each load and store.
set(checks -fsanitize=kernel-address,alignment --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0
           --param=asan-globals=0 -fstack-clash-protection -fpeel-loops
           -include${CMAKE_CURRENT_SOURCE_DIR}/include/emulator/prelude.h)

function(add_emulated_library name)
  add_library(${name} SHARED ${ARGN} $<TARGET_OBJECTS:emulator>)
  list(FILTER ARGN INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;${checks}")
  target_link_libraries(${name} PRIVATE emulator_settings core_settings Threads::Threads ${CMAKE_DL_LIBS})
  # Its calls must reach its own runtime, even if the process has loaded NVIDIA's.
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic,--no-undefined)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
  # As a file, which is not stripped: faults name their kernels by the table of symbols.
  install(PROGRAMS $<TARGET_FILE:${name}> DESTINATION pyllm)
endfunction()

cmake_path(SET backend NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc/cuda)
file(GLOB backend_sources CONFIGURE_DEPENDS ${backend}/*.cpp ${backend}/kernels/*.cu)
add_emulated_library(pyllm_cuda_emulated ${backend_sources})
target_link_libraries(pyllm_cuda_emulated PRIVATE pyllm_core)

file(GLOB planted_sources CONFIGURE_DEPENDS planted/*.cpp planted/*.cu)
add_emulated_library(pyllm_cuda_planted ${planted_sources})
