# Defines finegrad::libtorch, from the sources in `root`/finegrad/libtorch. The adapter is compiled
# by its user, because libtorch has no stable ABI.
#
# It needs only libtorch's CPU part, in TORCH_INSTALL_PREFIX or on CMAKE_PREFIX_PATH. Torch's own
# package sets that variable, but for the usual wheel it would also require the CUDA toolkit.
function(finegrad_add_libtorch root)
  find_library(FINEGRAD_TORCH_CPU torch_cpu HINTS ${TORCH_INSTALL_PREFIX} PATH_SUFFIXES lib)
  find_path(FINEGRAD_TORCH_INCLUDE torch/csrc/autograd/node.h
    HINTS ${TORCH_INSTALL_PREFIX} PATH_SUFFIXES include)
  if(NOT FINEGRAD_TORCH_CPU OR NOT FINEGRAD_TORCH_INCLUDE)
    message(FATAL_ERROR "finegrad::libtorch needs libtorch 2.13. Call find_package(Torch) first, or "
      "add the folder that holds libtorch's include and lib to CMAKE_PREFIX_PATH.")
  endif()
  cmake_path(GET FINEGRAD_TORCH_CPU PARENT_PATH libraries)

  file(GLOB sources CONFIGURE_DEPENDS ${root}/finegrad/libtorch/*.cpp)
  add_library(finegrad_libtorch STATIC ${sources})
  add_library(finegrad::libtorch ALIAS finegrad_libtorch)
  set_target_properties(finegrad_libtorch PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_include_directories(finegrad_libtorch PUBLIC ${root})
  target_include_directories(finegrad_libtorch SYSTEM PUBLIC
    ${FINEGRAD_TORCH_INCLUDE} ${FINEGRAD_TORCH_INCLUDE}/torch/csrc/api/include)
  # Spares each file the declarations of all of libtorch's ops.
  target_compile_definitions(finegrad_libtorch PRIVATE AT_PER_OPERATOR_HEADERS)
  # By name, or CMake warns that libtorch's OpenMP runtime hides the system's. They should share one.
  target_link_options(finegrad_libtorch INTERFACE -L${libraries} LINKER:-rpath,${libraries})
  target_link_libraries(finegrad_libtorch PUBLIC finegrad::finegrad -ltorch_cpu -lc10)
endfunction()
