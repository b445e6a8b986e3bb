# Builds the examples in C, C++ and Fortran against an installed clferry, as a dependent project would:
#
#     cmake -S examples -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.18)
project(clferry_examples C CXX Fortran)
enable_testing()
find_package(clferry 0.1 REQUIRED)

set(DEVICES "" CACHE STRING "The indices of the devices that the tests run on, with semicolons between them")

function(example name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library})
  add_test(NAME ${name} COMMAND ${name} ${DEVICES})
endfunction()

example(c_two_devices clferry::clferry c/two_devices.c)
example(c_shapes clferry::clferry c/shapes.c)
example(c_stencil clferry::clferry c/stencil.c)
example(cpp_tiles clferry::clferry cpp/tiles.cpp)
example(fortran_two_devices clferry::fortran fortran/opencl_setup.f90 fortran/two_devices.f90)

# Without a launcher these run as one rank.
if(TARGET clferry::mpi)
  example(c_mpi_stencil clferry::mpi c/mpi_stencil.c)
  example(c_mpi_transpose clferry::mpi c/mpi_transpose.c)
  example(fortran_mpi_stencil clferry::fortran_mpi fortran/opencl_setup.f90 fortran/mpi_stencil.f90)
  set_target_properties(fortran_mpi_stencil PROPERTIES Fortran_MODULE_DIRECTORY mpi-modules)
endif()
