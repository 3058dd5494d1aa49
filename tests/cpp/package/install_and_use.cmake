# Installs the library, moves the installation, and builds and runs a project against it.
# PROJECT is its folder, PROGRAM what it builds, and PREFIX where its other packages are.
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
run(${CMAKE_COMMAND} --install ${LIBRARY_BUILD} --prefix ${SCRATCH}/installed)
file(RENAME ${SCRATCH}/installed ${SCRATCH}/moved)
run(${CMAKE_COMMAND} -S ${PROJECT} -B ${SCRATCH}/build -G ${GENERATOR}
  -DCMAKE_CXX_COMPILER=${COMPILER} -Dfinegrad_ROOT=${SCRATCH}/moved -DCMAKE_PREFIX_PATH=${PREFIX})
run(${CMAKE_COMMAND} --build ${SCRATCH}/build)
run(${SCRATCH}/build/${PROGRAM} ${SCRATCH}/weights.safetensors)
file(REMOVE_RECURSE ${SCRATCH})
