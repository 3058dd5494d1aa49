#!/usr/bin/env bash
# Usage: run.sh SECONDS [TARGET...], from the repository's root, after `make build`.
# Fuzzes each target in turn, and stops at the first finding. A target's corpus and findings stay in
# build/fuzz/TARGET.
set -euo pipefail

seconds=$1
shift
(($#)) || set -- safetensors wiring idx neat
root=$PWD
python=${FUZZ_PYTHON:-$root/.venv/bin/python}

# The readers and the memory under them are instrumented. The ops that they call come from the plain
# library, whose kernels would take minutes to compile again.
declare -A readers=([safetensors]="io/files io/safetensors" [wiring]="dag/graph dag/state dag/wiring")
memory="tensor/dims tensor/layout tensor/pool tensor/storage"
flags=(-std=c++20 -O1 -gline-tables-only -Isrc -Iexamples -Wno-deprecated-declarations
  "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
  -fclang-abi-compat=17) # names constrained templates as GCC 12 does

build() {
  local sources=(tests/fuzz/libfuzzer "tests/fuzz/$1_fuzzer") objects=() source
  for source in ${readers[$1]:-} $memory; do sources+=("src/finegrad/$source"); done
  for source in "${sources[@]}"; do
    objects+=("build/fuzz/${source##*/}.o")
    ${CMAKE_CXX_COMPILER_LAUNCHER:-} clang++-19 "${flags[@]}" -c "$source.cpp" -o "${objects[-1]}"
  done
  clang++-19 "${flags[@]}" "${objects[@]}" build/dev/libfinegrad.a -lhwy -ldnnl -lgomp -lz \
    -o "build/fuzz/$1/fuzzer"
}

for target in "$@"; do
  echo "Fuzzing $target for $seconds s"
  mkdir -p "build/fuzz/$target"
  if [[ $target == neat ]]; then
    command=("$python" "$root/tests/fuzz/neat_fuzzer.py")
  else
    build "$target"
    command=(./fuzzer)
  fi
  dictionary=$root/tests/fuzz/$target.dict
  [[ ! -f $dictionary ]] || command+=("-dict=$dictionary")
  # Each input is written to a file, which is quickest in memory.
  TMPDIR=/dev/shm env -C "build/fuzz/$target" "${command[@]}" -max_total_time="$seconds" \
    -max_len=4096 -timeout=20 -verbosity=0 -print_funcs=0 -print_final_stats=1 corpus
done
