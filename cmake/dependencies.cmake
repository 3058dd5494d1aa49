# The libraries that the kernels use, as one target.
find_package(hwy CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(OpenMP REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

add_library(finegrad_dependencies INTERFACE)
target_link_libraries(finegrad_dependencies
  INTERFACE hwy::hwy Eigen3::Eigen OpenMP::OpenMP_CXX ${DNNL_LIBRARY})
