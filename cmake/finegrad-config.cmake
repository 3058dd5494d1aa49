# Read by `find_package(finegrad)`. The library is static, so its users link what it calls.
include(CMakeFindDependencyMacro)
find_dependency(hwy CONFIG)
find_dependency(OpenMP COMPONENTS CXX)
find_library(DNNL_LIBRARY dnnl)
if(NOT DNNL_LIBRARY)
  set(finegrad_FOUND FALSE)
  set(finegrad_NOT_FOUND_MESSAGE "finegrad needs oneDNN. On Debian: sudo apt-get install libdnnl-dev")
  return()
endif()

if(NOT TARGET finegrad::finegrad)
  include(${CMAKE_CURRENT_LIST_DIR}/finegrad-targets.cmake)
  target_link_libraries(finegrad::finegrad INTERFACE
    $<LINK_ONLY:hwy::hwy> $<LINK_ONLY:OpenMP::OpenMP_CXX> ${DNNL_LIBRARY})
endif()

if("libtorch" IN_LIST finegrad_FIND_COMPONENTS AND NOT TARGET finegrad::libtorch)
  include(${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake)
  get_target_property(finegrad_INCLUDE_DIR finegrad::finegrad INTERFACE_INCLUDE_DIRECTORIES)
  finegrad_add_libtorch(${finegrad_INCLUDE_DIR})
endif()
