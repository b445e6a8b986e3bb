# A project whose only language is Fortran.
cmake_minimum_required(VERSION 3.18)
project(fortran_alone Fortran)
find_package(clferry REQUIRED COMPONENTS mpi)
add_executable(calls calls.f90)
target_link_libraries(calls PRIVATE clferry::fortran_mpi)
