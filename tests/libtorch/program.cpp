#include "program.h"

#include <iterator>
#include <map>
#include <sstream>

using namespace finegrad;

namespace {

struct Operands {
  const Tensors& values;
  std::vector<int64_t> numbers;

  const Tensor& operator[](size_t i) const { return values.at(numbers.at(i)); }
};

Tensor& kept() {
  static Tensor tensor;
  return tensor;
}

Tensor pass_through(const Tensor& x) {
  return custom_function(
      "tripled gradient", [](const Tensors& in, Tensors&) { return in; },
      [](const FunctionContext& context) { return Tensors{context.grads[0] * 3}; })({x})[0];
}

Tensor failing_backward(const Tensor& x) {
  return custom_function(
      "failing", [](const Tensors& in, Tensors&) { return Tensors{clone(in[0])}; },
      [](const FunctionContext&) -> Tensors { throw std::runtime_error("thrown in backward"); })(
      {x})[0];
}

using In = const Operands&;
const std::map<std::string, std::function<Tensor(In)>> kByName = {
    {"add", [](In x) { return x[0] + x[1]; }},
    {"mul", [](In x) { return x[0] * x[1]; }},
    {"gt", [](In x) { return x[0] > x[1]; }},
    {"matmul", [](In x) { return matmul(x[0], x[1]); }},
    {"conv2d", [](In x) { return conv2d(x[0], x[1], {}, {}); }},
    {"tanh", [](In x) { return tanh(x[0]); }},
    {"log", [](In x) { return log(x[0]); }},
    {"sum", [](In x) { return sum(x[0]); }},
    {"clone", [](In x) { return clone(x[0]); }},
    {"detach", [](In x) { return detach(x[0]); }},
    {"select", [](In x) { return select(x[0], x.numbers[1], x.numbers[2]); }},
    {"narrow", [](In x) { return narrow(x[0], x.numbers[1], x.numbers[2], x.numbers[3]); }},
    {"transpose", [](In x) { return transpose(x[0], x.numbers[1], x.numbers[2]); }},
    {"expand", [](In x) { return expand(x[0], std::span(x.numbers).subspan(1)); }},
    {"index", [](In x) { return Tensor(x[0][x[1]]); }},
    {"copy_", [](In x) { return assign(x[0], x[1]), x[0]; }},
    {"add_", [](In x) { return x[0] += x[1], x[0]; }},
    {"mul_", [](In x) { return x[0] *= x[1], x[0]; }},
    {"ones", [](In) { return ones({2}); }},
    {"larger", [](In x) { return sum(x[0]) > sum(x[1]) ? x[0] * x[0] : x[1] * x[1]; }},
    {"mapped_tanh", [](In x) { return map([](const Tensor& row) { return tanh(row); }, 1, x[0]); }},
    {"grad", [](In x) { return grad({&x[0], 1}, {&x[1], 1}, {}, {.create_graph = true})[0]; }},
    {"leaf", [](In x) { return detach(x[0]).set_requires_grad(); }},
    {"backward", [](In x) { return x[0].backward(), x[0]; }},
    {"pass_through", [](In x) { return pass_through(x[0]); }},
    {"failing_backward", [](In x) { return failing_backward(x[0]); }},
    {"throw", [](In) -> Tensor { throw std::runtime_error("thrown in forward"); }},
    {"keep", [](In x) { return kept() = x[0]; }},
    {"kept", [](In) { return kept(); }},
};

}  // namespace

Tensors Program::operator()(Tensors values) const {
  std::istringstream lines(text_);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string op;
    words >> op;
    const Operands operands{values, {std::istream_iterator<int64_t>(words), {}}};
    if (op != "return") {
      values.push_back(kByName.at(op)(operands));
      continue;
    }
    Tensors results;
    for (const int64_t number : operands.numbers) results.push_back(values.at(number));
    return results;
  }
  return {};
}
