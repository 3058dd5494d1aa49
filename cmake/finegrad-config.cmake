# Read by `find_package(finegrad)`. The library is static, so its users link what it calls.
if(TARGET finegrad::finegrad)
  return()
endif()

include(CMakeFindDependencyMacro)
find_dependency(hwy CONFIG)
find_dependency(OpenMP COMPONENTS CXX)
find_library(DNNL_LIBRARY dnnl)
if(NOT DNNL_LIBRARY)
  set(finegrad_FOUND FALSE)
  set(finegrad_NOT_FOUND_MESSAGE "finegrad needs oneDNN. On Debian: sudo apt-get install libdnnl-dev")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/finegrad-targets.cmake)
target_link_libraries(finegrad::finegrad INTERFACE
  $<LINK_ONLY:hwy::hwy> $<LINK_ONLY:OpenMP::OpenMP_CXX> ${DNNL_LIBRARY})
