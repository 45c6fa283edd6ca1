find_package(Threads REQUIRED)

add_library(core_settings INTERFACE)
target_include_directories(core_settings INTERFACE . include)
target_compile_definitions(core_settings INTERFACE _GNU_SOURCE)
# The compiler must not fuse a multiply and an add on its own: it would do so in one loop and not in another.
target_compile_options(core_settings INTERFACE ${warnings} -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

file(GLOB sources CONFIGURE_DEPENDS base/*.c quant/*.c graph/*.c memory/*.c ref/*.c cpu/*.c sched/*.c sample/*.c)
add_library(pyllm_core SHARED ${sources})
target_include_directories(pyllm_core INTERFACE include)
target_link_libraries(pyllm_core PRIVATE core_settings Threads::Threads m)

# Compiles every kernel against one header of primitives. The other arguments are compiler flags.
file(GLOB kernel_sources CONFIGURE_DEPENDS cpu/kernels/*.c)
function(add_instruction_set name primitives)
  add_library(${name} OBJECT ${kernel_sources})
  target_link_libraries(${name} PRIVATE core_settings)
  target_compile_definitions(${name} PRIVATE ISA_PREFIX=${name} PRIMITIVES="cpu/isa/${primitives}.h")
  # The kernels say what to unroll and to vectorise, and -O3 would only add to it.
  target_compile_options(${name} PRIVATE -O2 ${ARGN})
  target_link_libraries(pyllm_core PRIVATE ${name})
  target_compile_definitions(pyllm_core PRIVATE HAVE_${name})
endfunction()

add_instruction_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 avx2 ${avx2_flags})
  add_instruction_set(avx512 avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  if(PYLLM_SIMDE)
    add_instruction_set(avx512_emulated avx512 ${avx2_flags} -O1 -Wno-psabi)
    target_include_directories(avx512_emulated SYSTEM PRIVATE ${PYLLM_SIMDE})
    target_compile_definitions(avx512_emulated
                               PRIVATE INTRINSICS_HEADER="${PROJECT_SOURCE_DIR}/tests/native/avx512_emulation.h")
  endif()
endif()
