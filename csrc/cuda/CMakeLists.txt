# libpyllm_cuda.so. This is a project of its own, so that pyllm's can outlive its failure: see optional.cmake.
#
# It calls nvcc itself, for the host code and the link too. CMake's CUDA language only knows the toolkits and the
# layouts that are older than it is.
cmake_minimum_required(VERSION 3.22)
project(pyllm_cuda LANGUAGES NONE)

set(NVCC nvcc CACHE STRING "The compiler, and any flags to add")
set(TARGETS "-gencode=arch=compute_80,code=sm_80" CACHE STRING "nvcc's flags for the architectures")
set(CORE "" CACHE FILEPATH "libpyllm_core.so")
option(WERROR "Treat compiler warnings as errors" OFF)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH csrc)
# As in the core, the compiler must not fuse a multiply and an add on its own.
set(flags -std=c++17 -O3 -fmad=false -D_GNU_SOURCE -I${csrc} -I${csrc}/include ${TARGETS}
          -Xcompiler=-fPIC,-fvisibility=hidden,-fvisibility-inlines-hidden,-ffp-contract=off,-fno-strict-aliasing
          -Xcompiler=-Wall,-Wextra,-Wshadow,-Wno-missing-field-initializers)
if(WERROR)
  list(APPEND flags --Werror=all-warnings -Xptxas=--warning-as-error -Xcompiler=-Werror)
endif()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} kernels/*.cu *.cpp)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/kernels)
foreach(source IN LISTS sources)
  add_custom_command(
    OUTPUT ${source}.o
    COMMAND ${NVCC} ${flags} -MD -MF ${source}.d -c ${PROJECT_SOURCE_DIR}/${source} -o ${source}.o
    DEPENDS ${source}
    DEPFILE ${source}.d
    COMMENT "Compiling ${source}"
    VERBATIM)
  list(APPEND objects ${source}.o)
endforeach()

# nvcc passes its arguments through a shell, and a file keeps them from it.
file(WRITE ${PROJECT_BINARY_DIR}/rpath [[-rpath=$ORIGIN]])

# The static runtime opens the driver when it is first called, so the library loads where there is none.
cmake_path(GET CORE PARENT_PATH core_folder)
add_custom_command(
  OUTPUT libpyllm_cuda.so
  COMMAND ${NVCC} -shared ${TARGETS} --cudart=static ${objects} -L${core_folder} -lpyllm_core
          -Xlinker=--no-undefined,--exclude-libs=ALL,@rpath -o libpyllm_cuda.so
  DEPENDS ${objects} ${CORE}
  COMMENT "Linking libpyllm_cuda.so"
  VERBATIM)
add_custom_target(library ALL DEPENDS libpyllm_cuda.so)
