# A host project. With MANTISSA_URL it fetches Mantissa, and otherwise it finds an installed copy.
cmake_minimum_required(VERSION 3.19)
project(host LANGUAGES CXX)

if(MANTISSA_URL)
  include(FetchContent)
  FetchContent_Declare(mantissa GIT_REPOSITORY "${MANTISSA_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(mantissa)
else()
  find_package(mantissa 0.1 REQUIRED)
endif()

add_library(plugin SHARED plugin.cpp)
target_link_libraries(plugin PRIVATE mantissa::mantissa)
target_include_directories(plugin SYSTEM PRIVATE "${EIGEN}" "${CMAKE_CURRENT_SOURCE_DIR}/own")
target_compile_definitions(plugin PRIVATE EIGEN_DEFAULT_TO_ROW_MAJOR EIGEN_DONT_VECTORIZE HAS_OWN_HEADERS)
add_executable(host host.cpp)
target_link_libraries(host plugin)
