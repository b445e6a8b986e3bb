# find_package(clferry) gives these targets:
#
#   clferry::clferry   the library and its headers, with OpenCL. It is the static library if
#                      clferry_USE_STATIC_LIBS is set before the call.
#   clferry::fortran   the same with the Fortran module, in a project that has enabled Fortran. The
#                      module is compiled there, since each compiler has its own format for modules.
#   clferry::mpi, clferry::fortran_mpi
#                      the same two with libclferry_mpi and MPI, if clferry was installed with the feature
#                      `mpi`. They need the MPI that it was installed with.

include(CMakeFindDependencyMacro)
find_dependency(OpenCL)
get_filename_component(_clferry_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
get_property(_clferry_languages GLOBAL PROPERTY ENABLED_LANGUAGES)

if(NOT TARGET clferry::clferry)
  if(clferry_USE_STATIC_LIBS)
    add_library(clferry::clferry STATIC IMPORTED)
    set_target_properties(clferry::clferry PROPERTIES
      IMPORTED_LOCATION "${_clferry_prefix}/lib/libclferry.a"
      INTERFACE_LINK_LIBRARIES "pthread;dl;m")
  else()
    add_library(clferry::clferry SHARED IMPORTED)
    set_target_properties(clferry::clferry PROPERTIES
      IMPORTED_LOCATION "${_clferry_prefix}/lib/libclferry.so.0"
      IMPORTED_SONAME libclferry.so.0)
  endif()
  target_include_directories(clferry::clferry INTERFACE "${_clferry_prefix}/include")
  target_link_libraries(clferry::clferry INTERFACE OpenCL::OpenCL)
endif()

# Compiles an installed Fortran module into a static library of the dependent project.
function(_clferry_add_module name source)
  set(modules "${CMAKE_CURRENT_BINARY_DIR}/clferry-modules")
  add_library(clferry_${name} STATIC EXCLUDE_FROM_ALL "${_clferry_prefix}/include/${source}")
  set_target_properties(clferry_${name} PROPERTIES Fortran_MODULE_DIRECTORY "${modules}" POSITION_INDEPENDENT_CODE ON)
  target_include_directories(clferry_${name} PUBLIC "${modules}")
  target_link_libraries(clferry_${name} PUBLIC ${ARGN})
  add_library(clferry::${name} ALIAS clferry_${name})
endfunction()

if(Fortran IN_LIST _clferry_languages AND NOT TARGET clferry::fortran)
  _clferry_add_module(fortran clferry.f90 clferry::clferry)
endif()

if(EXISTS "${_clferry_prefix}/include/clferry_mpi.h" AND NOT TARGET clferry::mpi)
  find_package(MPI QUIET)
  if(MPI_FOUND)
    add_library(clferry::mpi INTERFACE IMPORTED)
    if(clferry_USE_STATIC_LIBS)
      target_link_libraries(clferry::mpi INTERFACE "${_clferry_prefix}/lib/libclferry_mpi.a")
    else()
      target_link_libraries(clferry::mpi INTERFACE "${_clferry_prefix}/lib/libclferry_mpi.so.0")
    endif()
    target_link_libraries(clferry::mpi INTERFACE clferry::clferry
      $<TARGET_NAME_IF_EXISTS:MPI::MPI_C> $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>)
  endif()
  if(MPI_Fortran_FOUND)
    _clferry_add_module(fortran_mpi clferry_mpi.f90 clferry::fortran clferry::mpi MPI::MPI_Fortran)
  endif()
endif()
