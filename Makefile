# Each target installs and builds what it needs. To compile through a cache, set CMake's own
# variable in the environment: CMAKE_CXX_COMPILER_LAUNCHER=ccache.

PYTHON ?= python3
SEEDS ?= 0 2000
SECONDS ?= 600
OPTIONS ?=
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14

BIN := .venv/bin
BUILD := build/dev
BUILD_PACKAGES := g++ cmake ninja-build python3-dev python3-venv libhwy-dev libdnnl-dev \
  libeigen3-dev nlohmann-json3-dev zlib1g-dev libgtest-dev libgmock-dev libbenchmark-dev
DATA_PACKAGES := dataset-fashion-mnist
BROWSER_PACKAGES := chromium fonts-dejavu-core
SANITIZER_PACKAGES := clang libclang-rt-dev libomp-dev llvm
FUZZ_PACKAGES := clang-19 libclang-rt-19-dev
# One version of the formatter, which Debian 12 and 13 both have: others lay code out differently.
LINT_PACKAGES := clang-format-19 clang-tidy libomp-dev
CXX_FILES = $(shell find src adapters python/native tests benchmarks examples -name '*.cpp' -o -name '*.h')

.PHONY: build demo test fuzz random-programs opinfo bench bench-docs lint format asan tsan wheel \
  check-install clean packages gpu gpu-kit data browser lint-tools configure

build: configure
	cmake --build $(BUILD) --target _native

demo: build
	$(BIN)/python -m benchmarks

test: configure data browser .venv/dev.installed
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

# With Clang, whose OpenMP runtime tells ThreadSanitizer of its barriers, and unoptimised, since
# instrumented kernels take an optimiser many minutes.
asan: SANITIZERS := address,undefined
tsan: SANITIZERS := thread
asan tsan: packages
	@bash scripts/install_packages.sh $(SANITIZER_PACKAGES)
	cmake -S . -B build/$@ -G Ninja --log-level=WARNING -DFINEGRAD_TESTS=ON \
	  -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-g1 \
	  -fsanitize=$(SANITIZERS) -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
	cmake --build build/$@ --target core_tests
	ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	  TSAN_OPTIONS="allocator_may_return_null=1 ignore_noninstrumented_modules=1" \
	  setarch --addr-no-randomize ctest --test-dir build/$@ -L core --output-on-failure --no-tests=error

# The wheel holds the libraries that it needs, but for OpenMP's runtime: it shares PyTorch's.
wheel: .venv/release.installed
	rm -rf dist build/plain
	$(BIN)/python -m build --sdist --outdir dist
	$(BIN)/python -m build --wheel --outdir build/plain
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir dist \
	  build/plain/*.whl

check-install: wheel
	$(BIN)/python -m tests.install --oldest $(OLDEST_PYTHON) --newest $(NEWEST_PYTHON) $(OPTIONS)

# These two install nothing, so that they serve a machine that reaches no registry.
gpu:
	bash scripts/check_gpu.sh $(OPTIONS)

gpu-kit:
	bash scripts/check_gpu.sh --pack

fuzz: build .venv/fuzz.installed
	@bash scripts/install_packages.sh $(FUZZ_PACKAGES)
	bash tests/fuzz/run.sh $(SECONDS) $(OPTIONS)

random-programs: build
	$(BIN)/python -m tests.python.random_programs $(SEEDS)

opinfo: build .venv/dev.installed
	$(BIN)/python -m tests.python.ops.opinfo

bench: build data .venv/bench.installed
	cmake --build $(BUILD) --target handwritten eager_benchmark libtorch_benchmark dagnet_benchmark \
	  fashion_mnist
	$(BIN)/python -m benchmarks.suite $(OPTIONS)

bench-docs: .venv/bench.installed
	$(BIN)/python -m benchmarks.report --publish

lint: configure lint-tools
	@echo clang-format; clang-format-19 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@echo clang-tidy; echo $(filter %.cpp,$(CXX_FILES)) | xargs -n 1 -P $$(nproc) \
	  clang-tidy -p $(BUILD) --quiet --extra-arg=-fno-caret-diagnostics

format: lint-tools
	@echo clang-format; clang-format-19 -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf build python/finegrad/*.so benchmarks/cpp/handwritten/*.so

packages:
	@bash scripts/install_packages.sh $(BUILD_PACKAGES)

data:
	@bash scripts/install_packages.sh $(DATA_PACKAGES)

browser:
	@bash scripts/install_packages.sh $(BROWSER_PACKAGES)

lint-tools: .venv/dev.installed
	@bash scripts/install_packages.sh $(LINT_PACKAGES)

configure: .venv/demo.installed
	cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DFINEGRAD_PYTHON=ON -DFINEGRAD_TESTS=ON \
	  -DFINEGRAD_LIBTORCH=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

$(BIN)/pip: | packages
	$(PYTHON) -m venv .venv

# pip only points the environment at python/finegrad. The extension there comes from $(BUILD), so
# Python and the C++ tests share one compilation of the core.
.venv/demo.installed: requirements/demo.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -r requirements/demo.txt
	$(BIN)/pip install --no-deps --no-build-isolation --editable . \
	  --config-settings wheel.cmake=false --config-settings editable.mode=inplace
	touch $@

.venv/%.installed: requirements/%.txt .venv/demo.installed
	$(BIN)/pip install -r $<
	touch $@
