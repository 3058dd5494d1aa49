# The libraries that the core uses, as one target.
function(finegrad_require found library package)
  if(NOT found)
    message(FATAL_ERROR "finegrad needs ${library}. On Debian: sudo apt-get install ${package}")
  endif()
endfunction()

find_package(hwy CONFIG QUIET)
finegrad_require("${hwy_FOUND}" "Google Highway" libhwy-dev)

# oneDNN's own CMake package would also require the OpenCL headers.
find_path(DNNL_INCLUDE_DIR dnnl.h)
find_library(DNNL_LIBRARY dnnl)
finegrad_require("${DNNL_INCLUDE_DIR}" oneDNN libdnnl-dev)
finegrad_require("${DNNL_LIBRARY}" oneDNN libdnnl-dev)

find_package(Eigen3 CONFIG QUIET)
finegrad_require("${Eigen3_FOUND}" Eigen libeigen3-dev)

find_package(nlohmann_json CONFIG QUIET)
finegrad_require("${nlohmann_json_FOUND}" nlohmann-json nlohmann-json3-dev)

find_package(OpenMP QUIET COMPONENTS CXX)
finegrad_require("${OpenMP_CXX_FOUND}" "a compiler with OpenMP" g++)

add_library(finegrad_dependencies INTERFACE)
target_include_directories(finegrad_dependencies SYSTEM INTERFACE ${DNNL_INCLUDE_DIR})
target_link_libraries(finegrad_dependencies
  INTERFACE hwy::hwy Eigen3::Eigen nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ${DNNL_LIBRARY})
