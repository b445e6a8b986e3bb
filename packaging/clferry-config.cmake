# find_package(clferry) gives these targets:
#
#   clferry::clferry   the library and its headers, with OpenCL. It is the static library if
#                      clferry_USE_STATIC_LIBS is set before the call.
#   clferry::fortran   the same with the Fortran module, in a project that has enabled Fortran. The
#                      module is compiled there, since each compiler has its own format for modules.
#   clferry::mpi, clferry::fortran_mpi
#                      the same two with libclferry_mpi and MPI, if clferry was installed with the feature
#                      `mpi`. They need the MPI that it was installed with.
#
# find_package(clferry REQUIRED COMPONENTS mpi) fails, and says why, if those two cannot be given.

get_filename_component(_clferry_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
get_property(_clferry_languages GLOBAL PROPERTY ENABLED_LANGUAGES)

if(C IN_LIST _clferry_languages OR CXX IN_LIST _clferry_languages)
  include(CMakeFindDependencyMacro)
  find_dependency(OpenCL)
  set(_clferry_opencl OpenCL::OpenCL)
else()
  # CMake's own search compiles C. Fortran needs no headers, and clferry opens the loader by itself.
  find_library(OpenCL_LIBRARY OpenCL)
  set(_clferry_opencl "$<$<BOOL:${OpenCL_LIBRARY}>:${OpenCL_LIBRARY}>")
endif()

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
  target_link_libraries(clferry::clferry INTERFACE ${_clferry_opencl})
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

set(_clferry_mpi_problem "")
if(NOT EXISTS "${_clferry_prefix}/include/clferry_mpi.h")
  set(_clferry_mpi_problem "clferry was installed without MPI. Install it again with `--features mpi`")
else()
  find_package(MPI QUIET)
  set(_clferry_lacking "")
  foreach(_clferry_language C CXX Fortran)
    if(_clferry_language IN_LIST _clferry_languages AND NOT MPI_${_clferry_language}_FOUND)
      list(APPEND _clferry_lacking ${_clferry_language})
    endif()
  endforeach()
  if(_clferry_lacking)
    list(JOIN _clferry_lacking " and " _clferry_lacking)
    set(_clferry_mpi_problem "CMake finds no MPI for ${_clferry_lacking}, so clferry's targets for MPI cannot be used there. Install the MPI that clferry was installed with, or set MPI_HOME")
    if(NOT clferry_FIND_QUIETLY AND NOT clferry_FIND_REQUIRED_mpi)
      message(WARNING "${_clferry_mpi_problem}.")
    endif()
  endif()
  if((MPI_C_FOUND OR MPI_CXX_FOUND OR MPI_Fortran_FOUND) AND NOT TARGET clferry::mpi)
    add_library(clferry::mpi INTERFACE IMPORTED)
    if(clferry_USE_STATIC_LIBS)
      target_link_libraries(clferry::mpi INTERFACE "${_clferry_prefix}/lib/libclferry_mpi.a")
    else()
      target_link_libraries(clferry::mpi INTERFACE "${_clferry_prefix}/lib/libclferry_mpi.so.0")
    endif()
    target_link_libraries(clferry::mpi INTERFACE clferry::clferry
      $<TARGET_NAME_IF_EXISTS:MPI::MPI_C> $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>)
  endif()
  if(MPI_Fortran_FOUND AND NOT TARGET clferry::fortran_mpi)
    _clferry_add_module(fortran_mpi clferry_mpi.f90 clferry::fortran clferry::mpi MPI::MPI_Fortran)
  endif()
endif()

set(clferry_mpi_FOUND TRUE)
if(_clferry_mpi_problem)
  set(clferry_mpi_FOUND FALSE)
endif()
foreach(_clferry_component IN LISTS clferry_FIND_COMPONENTS)
  if(clferry_FIND_REQUIRED_${_clferry_component} AND NOT clferry_${_clferry_component}_FOUND)
    set(clferry_FOUND FALSE)
    set(clferry_NOT_FOUND_MESSAGE "${_clferry_mpi_problem}.")
    if(NOT _clferry_component STREQUAL mpi)
      set(clferry_NOT_FOUND_MESSAGE "clferry has no component `${_clferry_component}`. Its only one is `mpi`.")
    endif()
  endif()
endforeach()
