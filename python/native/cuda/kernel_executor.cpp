// Runs a program's kernels with PyTorch's memory, on its current stream, and leaves large products
// and routines to it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <map>

#include "finegrad/cuda/call_program.h"
#include "finegrad/cuda/compiler.h"
#include "finegrad/cuda/loaded_program.h"
#include "native/cuda/device_program.h"
#include "native/listing/listings.h"

namespace finegrad::python {
namespace {

nb::module_ cuda_module() { return nb::module_::import_("finegrad._cuda"); }

int64_t address_of(nb::handle tensor) {
  return nb::cast<int64_t>(call_method(tensor, FINEGRAD_NAME("data_ptr")));
}

nb::object dtype_object(DType dtype) { return nb::steal(to_python(dtype)); }

class KernelExecutor final : public Executor {
 public:
  KernelExecutor(const plan::Program& program, size_t inputs, nb::object gpu)
      : program_(program),
        translation_(cuda::translate(program, inputs)),
        gpu_(std::move(gpu)),
        allocate_(gpu_.attr("allocate")) {
    for (const cuda::Translation::Piece& piece : translation_.pieces) {
      library_steps_.push_back(std::visit([&](const auto& of) { return library_step(of); }, piece));
    }
  }

  const char* name() const override { return "kernels"; }
  bool is_allowed() const override {
    return translation_.is_repeatable || !is_true(gpu_.attr(FINEGRAD_NAME("must_repeat"))());
  }

  DeviceRun run(std::span<const nb::object> inputs) override {
    DeviceRun run{allocate(DType::Bool, (program_.arena_bytes + 7) / 8 * 8), {}, {}};
    for (const plan::Program::Output& output : program_.outputs)
      run.outputs.push_back(allocate(output.dtype, output.size));
    const OnStream& loaded = on_current_stream(inputs.size());
    nb::list bases;
    bases.append(run.arena);
    bases.append(loaded.constants);
    for (const nb::object& input : inputs) bases.append(input);
    for (const nb::object& output : run.outputs) bases.append(output);
    const nb::object scratch = translation_.scratch_bytes == 0
                                   ? run.arena
                                   : allocate(DType::Int64, translation_.scratch_bytes / 8);
    bases.append(scratch);
    std::vector<int64_t> addresses;
    for (const nb::handle base : bases) addresses.push_back(address_of(base));

    for (size_t piece = 0; piece < library_steps_.size(); ++piece) {
      if (library_steps_[piece]) {
        library_steps_[piece](bases);
      } else {
        loaded.program.launch(piece, addresses);
      }
    }
    if (translation_.can_fail)
      run.miss =
          cuda::miss_of(program_, nb::cast<int64_t>(scratch.attr("select")(0, 0).attr("item")()));
    return run;
  }

 private:
  // Memory is used only on the stream that it was taken on, so the allocator may reuse it at once.
  struct OnStream {
    nb::object constants, table;
    cuda::LoadedProgram program;
  };

  nb::object allocate(DType dtype, int64_t size) const {
    return allocate_(size, dtype_object(dtype));
  }

  const OnStream& on_current_stream(size_t inputs) {
    const auto stream = nb::cast<uintptr_t>(gpu_.attr(FINEGRAD_NAME("current_stream"))());
    if (const auto found = streams_.find(stream); found != streams_.end()) return found->second;
    const std::vector<std::byte>& bytes = translation_.constants;
    const nb::object constants = gpu_.attr("upload")(nb::bytes(bytes.data(), bytes.size()));
    const size_t bases = plan::kFirstInput + inputs + program_.outputs.size() + 1;
    const nb::object table = allocate(DType::Int64, static_cast<int64_t>(bases));
    const auto compile = [&](const std::string& source, int architecture) {
      const auto code = nb::cast<nb::bytes>(gpu_.attr("compile")(source, architecture));
      return std::string(code.c_str(), code.size());
    };
    cuda::LoadedProgram program(nb::cast<cuda::Device&>(gpu_.attr("driver")), translation_, compile,
                                {address_of(constants), address_of(table)}, stream);
    return streams_.emplace(stream, OnStream{constants, table, std::move(program)}).first->second;
  }

  static nb::object library_step(const cuda::Translation::Launches& /*launches*/) { return {}; }

  static nb::object library_step(const cuda::LibraryProduct& product) {
    const auto matrices = [](const cuda::LibraryProduct::Matrices& of) {
      return nb::make_tuple(of.start.base, of.start.bytes, of.sizes, of.strides);
    };
    return cuda_module().attr("product_step")(dtype_object(product.dtype), product.add,
                                              matrices(product.out), matrices(product.a),
                                              matrices(product.b));
  }

  nb::object library_step(const cuda::LibraryCall& call) const {
    nb::list places;
    for (size_t i = 0; i < call.starts.size(); ++i) {
      const plan::CallStep::Argument& argument = call.call->arguments[i];
      places.append(nb::make_tuple(dtype_object(argument.dtype), call.starts[i],
                                   call.call->lanes * argument.layout->numel));
    }
    const nb::object module = exported_module(*cuda::program_of(*call.call));
    return cuda_module().attr("routine_step")(module.attr("to")(gpu_.attr("device")), places,
                                              call.call->outputs, call.failure);
  }

  const plan::Program& program_;
  cuda::Translation translation_;
  nb::object gpu_;  // a `finegrad._cuda.Gpu`
  nb::object allocate_;
  std::vector<nb::object> library_steps_;  // by piece; null for launches
  std::map<uintptr_t, OnStream> streams_;
};

}  // namespace

bool has_kernels(nb::handle device) { return !cuda_module().attr("libraries")(device).is_none(); }

std::shared_ptr<Executor> make_kernel_executor(const plan::Program& program, size_t inputs,
                                               nb::handle device) {
  return std::make_shared<KernelExecutor>(program, inputs, cuda_module().attr("gpu_for")(device));
}

void bind_cuda(nb::module_& module) {
  devices("CPU");
  nb::class_<cuda::Device>(module, "CudaDriver").def(nb::init<const std::string&, int>());
  nb::class_<cuda::Compiler>(module, "Nvrtc")
      .def(nb::init<const std::string&>())
      .def("identity", &cuda::Compiler::identity)
      .def("compile", [](const cuda::Compiler& compiler, const std::string& source, int target) {
        std::string code;
        {
          const nb::gil_scoped_release released;
          code = compiler.compile(source, target);
        }
        return nb::bytes(code.data(), code.size());
      });
}

}  // namespace finegrad::python
