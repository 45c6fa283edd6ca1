find_package(Threads REQUIRED)

add_library(core_settings INTERFACE)
target_include_directories(core_settings INTERFACE . include)
target_compile_definitions(core_settings INTERFACE _GNU_SOURCE)
# The compiler must not fuse a multiply and an add on its own: it would do so in one loop and not in another.
target_compile_options(core_settings INTERFACE ${warnings} -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

file(GLOB sources CONFIGURE_DEPENDS base/*.c quant/*.c graph/*.c memory/*.c ref/*.c cpu/*.c sched/*.c sample/*.c)
add_library(pyllm_core SHARED ${sources})
target_include_directories(pyllm_core INTERFACE include)
target_link_libraries(pyllm_core PRIVATE core_settings Threads::Threads m ${CMAKE_DL_LIBS})

# Compiles every kernel against one header of primitives. The other arguments are compiler flags.
file(GLOB kernel_sources CONFIGURE_DEPENDS cpu/kernels/*.c)
function(add_instruction_set name primitives)
  add_library(${name} OBJECT ${kernel_sources})
  target_link_libraries(${name} PRIVATE core_settings)
  target_compile_definitions(${name} PRIVATE ISA_PREFIX=${name} PRIMITIVES="cpu/isa/${primitives}.h")
  # The kernels say what to unroll and in which order. GCC's passes that reorder them only make it spill registers.
  target_compile_options(${name} PRIVATE -O2 "$<$<C_COMPILER_ID:GNU>:-fno-tree-ter;-fno-tree-reassoc;-fno-schedule-insns;-fno-schedule-insns2>" ${ARGN})
  target_link_libraries(pyllm_core PRIVATE ${name})
  target_compile_definitions(pyllm_core PRIVATE HAVE_${name})
endfunction()

# The same, with the instructions that AVX2 lacks supplied by tests/native/.
function(add_emulated_instruction_set name)
  add_instruction_set(${name}_emulated ${name} ${avx2_flags} -O1 -Wno-psabi)
  target_include_directories(${name}_emulated SYSTEM PRIVATE ${PYLLM_SIMDE})
  target_compile_definitions(${name}_emulated
                             PRIVATE INTRINSICS_HEADER="${PROJECT_SOURCE_DIR}/tests/native/${name}_emulation.h")
endfunction()

add_instruction_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 avx2 ${avx2_flags})
  add_instruction_set(avx512 avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  include(CheckCCompilerFlag)
  check_c_compiler_flag(-mavxvnni compiler_has_avx_vnni)
  if(compiler_has_avx_vnni)
    add_instruction_set(avx_vnni avx_vnni ${avx2_flags} -mavxvnni)
  endif()
  if(PYLLM_SIMDE)
    add_emulated_instruction_set(avx512)
    add_emulated_instruction_set(avx_vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon neon -march=armv8.2-a+dotprod)
endif()
