#!/bin/bash
# Builds finegrad for a Python that has PyTorch with CUDA, runs the tests on the GPU, and then the
# benchmarks, which get this script's arguments. PYTHON names that Python. It installs nothing.
#
# For a machine that lacks the build's libraries and reaches no registry, run this with --pack on a
# Debian machine first, and take build/gpu-kit along.
set -euo pipefail
cd "$(dirname "$0")/.."
kit=$PWD/build/gpu-kit
build=$PWD/build/gpu
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}

if [ "${1:-}" = --pack ]; then
  rm -rf "$kit" && mkdir -p "$kit"
  headers="libhwy-dev libdnnl-dev libeigen3-dev nlohmann-json3-dev"
  libraries=$(apt-cache depends $headers | sed -nE 's/.*Depends: (lib(hwy|dnnl).*)/\1/p')
  (cd "$kit" && apt-get download $headers $libraries ocl-icd-libopencl1)
  "$python" -m pip download --quiet --no-deps --dest "$kit" "$(grep nanobind requirements/demo.txt)"
  du -sh "$kit"
  exit
fi

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
  echo "SKIPPED: $python has no PyTorch that sees a CUDA device. Nothing was run on a GPU."
  exit
fi

export PYTHONPATH=$PWD/python PYTHONUNBUFFERED=1
if [ -d "$kit" ]; then
  mkdir -p "$build/kit"
  for package in "$kit"/*.deb; do dpkg -x "$package" "$build/kit"; done
  "$python" -m zipfile --extract "$kit"/nanobind-*.whl "$build/kit/python"
  export PYTHONPATH=$PYTHONPATH:$build/kit/python CMAKE_PREFIX_PATH=$build/kit/usr
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$build/kit/usr/lib/$(uname -m)-linux-gnu
fi
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DFINEGRAD_PYTHON=ON \
  -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')"
cmake --build "$build" --target _native

status=0
"$python" -m pytest -ra tests/python/devices/on_device tests/python/track/test_device_times.py || status=1
"$python" -m benchmarks.cuda "$@" || status=1
exit $status
