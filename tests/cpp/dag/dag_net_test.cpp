// The C++ DagNet: its values and gradients, its edits and state, and what plans make of them.
#include "tensor_testing.h"

namespace finegrad {
namespace {

using dag::Activation;
using dag::Aggregation;
using testing::ElementsAre;

// Unit 3 comes before unit 2, and nothing reads unit 4.
const std::vector<dag::Edge> kEdges = {{3, 5}, {0, 3}, {3, 2}, {1, 2}, {2, 5}, {2, 4}};

class DagNetTest : public testing::Test {
 protected:
  DagNetTest() { modes.default_float = DType::Float64; }
  ~DagNetTest() override { modes.default_float = DType::Float32; }

  static nn::DagNet small() {
    nn::DagNet net(2, 1, kEdges);
    net.bias = sample_leaf({6}, 1);
    return net;
  }

  static Tensor by_edges(const nn::DagNet& net, const Tensor& x) {
    const Tensor& w = net.weight;
    const Tensor three = tanh(select(x, -1, 0) * w[1] + net.bias[3]);
    const Tensor two = tanh(three * w[2] + select(x, -1, 1) * w[3] + net.bias[2]);
    return unsqueeze(three * w[0] + two * w[4] + net.bias[5], -1);
  }

  static void expect_same(const Tensor& got, const Tensor& expected, const Tensors& leaves) {
    expect_close(got, expected);
    const Tensors found = gradients(got, leaves);
    const Tensors wanted = gradients(expected, leaves);
    for (size_t i = 0; i < leaves.size(); ++i) expect_close(found[i], wanted[i]);
  }
};

TEST_F(DagNetTest, IsTheLoopOverItsEdges) {
  const nn::DagNet net = small();
  for (const Dims& shape : {Dims{2}, Dims{3, 2}, Dims{7, 7, 2}}) {
    const Tensor x = sample_leaf(shape, 2);
    expect_same(net(x), by_edges(net, x), {x, net.weight, net.bias});
    expect_close(narrow(net.all_units(x), -1, 5, 1), net(x));
  }
}

TEST_F(DagNetTest, HasSecondDerivatives) {
  const nn::DagNet net = small();
  const Tensor x = sample_leaf({3, 2}, 2);
  const auto slope = [&](const Tensor& y) { return gradients(y, {x}, {.create_graph = true})[0]; };
  expect_same(slope(net(x * net.weight[0])), slope(by_edges(net, x * net.weight[0])),
              {x, net.weight, net.bias});
}

TEST_F(DagNetTest, EachUnitHasItsOwnFunctions) {
  dag::Graph graph = dag::make_graph(2, 2, {{0, 2}, {1, 2}, {0, 3}, {1, 3}});
  graph.units[2] = {Activation::Square, Aggregation::Max, 2};
  graph.units[3] = {dag::activation_named("abs"), dag::aggregation_named("product")};
  nn::DagNet net(graph);
  net.weight = ones({4});
  EXPECT_THAT(numbers(net(tensor({3.0, -5.0}))), ElementsAre(36, 15));
}

TEST_F(DagNetTest, APopulationIsEachNetwork) {
  const std::vector<nn::DagNet> nets = {small(), nn::DagNet(2, 1, {{1, 2}})};
  const Tensor x = sample_leaf({5, 2}, 2);
  const Tensor each[] = {nets[0](x), nets[1](x)};
  expect_same(nn::DagNet::population(nets, x), stack(each), {x, nets[0].weight, nets[1].bias});
}

TEST_F(DagNetTest, EditsKeepWhatSurvives) {
  nn::DagNet net = small();
  const Tensor x = sample({5, 2}, 2);
  const Tensor before = net(x);
  EXPECT_THAT(net.remove_units({4}).edges, ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(net.add_units(1).units, ElementsAre(0, 1, 2, 3, -1, 4));
  EXPECT_THAT(net.add_edges({{4, 5}, {0, 4}}).edges, ElementsAre(0, 1, 2, 3, 4, -1, -1));
  EXPECT_THAT(net.remove_edges({{4, 5}}).edges, ElementsAre(0, 1, 2, 3, 4, 6));
  expect_close(net(x), before);
  sum(net(x)).backward();
  EXPECT_EQ(net.weight.grad().numel(), 6);
}

TEST_F(DagNetTest, ErrorsNameTheCauseAndChangeNothing) {
  nn::DagNet net = small();
  expect_error([&] { net.add_edges({{5, 3}}); }, "cycle 3 -> 5 -> 3");
  expect_error([&] { net.add_edges({{0, 3}}); }, "duplicate");
  expect_error([&] { net.add_edges({{2, 0}}); }, "into an input");
  expect_error([&] { net.add_edges({{2, 6}}); }, "out of range");
  expect_error([&] { net.remove_edges({{0, 5}}); }, "does not have");
  expect_error([&] { net.add_units(-1); }, "expected a count");
  expect_error([&] { net(zeros({4, 3})); }, "expected x of shape [..., 2]");
  expect_error([&] { net(zeros({4, 2}, DType::Float32)); }, "one floating-point dtype");
  expect_error([] { nn::DagNet(dag::Graph{2, 1, {}, {}}); }, "expected from 3");
  EXPECT_EQ(net.graph().edges, kEdges);
  EXPECT_EQ(net.weight.numel(), 6);
}

TEST_F(DagNetTest, TheStateCarriesTheWiring) {
  const nn::Sequential saved(nn::Linear(3, 2), small());
  nn::Sequential loaded(nn::Linear(3, 2), nn::DagNet(2, 1, {}));
  const Tensor x = sample({5, 3}, 2);
  const Tensor before = loaded(x);
  NamedTensors damaged = saved.state_dict();
  damaged.erase("0.bias");
  expect_error([&] { loaded.load_state_dict(damaged); }, "\"0.bias\" is missing");
  expect_close(loaded(x), before);
  loaded.load_state_dict(saved.state_dict());
  expect_close(loaded(x), saved(x));
}

TEST_F(DagNetTest, AnEditEndsItsPlans) {
  nn::DagNet net = small();
  auto jitted = jit(net, [&](const Tensor& x) { return net(x); });
  const Tensor x = sample_leaf({5, 2}, 2);
  for (const bool is_edited : {false, true}) {
    if (is_edited) {
      net.remove_edges({{2, 4}});
      net.add_edges({{1, 5}});
      net.weight = sample_leaf({6}, 3);
    }
    for (int call = 0; call < 4; ++call) expect_same(jitted(x), net(x), {x, net.weight, net.bias});
    EXPECT_TRUE(jitted.replayed()) << jitted.reason();
  }
}

TEST_F(DagNetTest, SplitsIntoHalves) {
  nn::DagNet net = small();
  auto passes = split(net);
  const Tensor x = sample_leaf({5, 2}, 2);
  const Tensors expected = gradients(by_edges(net, x), {x, net.weight, net.bias});
  auto [out, saved] = passes.forward(x);
  expect_close(passes.backward_input(saved, {sample(out.shape(), 99)})[0], expected[0]);
  const NamedTensors later = passes.backward_weight(saved);
  expect_close(later.at("weight"), expected[1]);
  expect_close(later.at("bias"), expected[2]);
}

}  // namespace
}  // namespace finegrad
