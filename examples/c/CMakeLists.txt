# cmake -S . -B build -Dpyllm_DIR=$(python -c "import pyllm; print(pyllm.get_cmake_dir())") && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(pyllm_examples LANGUAGES C)
find_package(pyllm CONFIG REQUIRED)

add_library(callback MODULE callback.c)
target_link_libraries(callback PRIVATE pyllm::core)

add_executable(graph graph.c)
target_link_libraries(graph PRIVATE pyllm::core)
