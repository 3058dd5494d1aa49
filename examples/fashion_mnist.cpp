// Trains a conv net on Fashion-MNIST. After each convolution, a custom function runs Frank-Wolfe
// steps on every feature plane: a plain loop, which `map` spreads over the threads.
#include <getopt.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <iostream>

#include "finegrad/finegrad.h"
#include "idx.h"

namespace fg = finegrad;
using fg::Tensor;
using fg::Tensors;

namespace {

constexpr int64_t kBatch = 20;
constexpr int64_t kSide = 28;
constexpr int kSteps = 20;
constexpr float kPull = 0.25F;
constexpr float kGrid = 4096;
constexpr double kFirstRate = 3e-3;  // of learning, which falls to 0 in a straight line
constexpr double kPixelMean = 0.286;
constexpr double kPixelSpread = 0.353;

float compare(float a, float b) { return a != b ? std::copysign(1.0F, a - b) : 0.0F; }

// To the nearest integer, ties to even. Unlike a call of `nearbyint`, this vectorises.
float nearest(float x) {
  const float size = std::abs(x);
  return size < 0x1p23F ? std::copysign(size + 0x1p23F - 0x1p23F, x) : x;
}

// Pulls each cell towards its neighbours. At an edge, a cell is its own neighbour.
void cut_plane(fg::InputSpans<float> in, fg::OutputSpans<float> out) {
  const std::span<const float> field = in[0];
  const std::span<float> next = out[0];
  const int64_t cells = std::ssize(field);
  const int64_t columns = in[0].shape[1];
  // With the edge rows doubled and a mask for the edge columns, a step is one flat loop.
  std::vector<float> padded(cells + 2 * columns);
  std::vector<float> has_left(cells + 1, 1);
  for (int64_t i = 0; i <= cells; i += columns) has_left[i] = 0;
  const float* v = &padded[columns];

  std::ranges::copy(field, next.begin());
  for (int step = 0; step < kSteps; ++step) {
    const float rate = step % 2 == 1 ? 0.5F : 0.25F;
    auto end = padded.begin();
    for (const auto rows : {next.first(columns), next, next.last(columns)}) {
      end = std::copy(rows.begin(), rows.end(), end);
    }
#pragma omp simd
    for (int64_t i = 0; i < cells; ++i) {
      const float votes = compare(v[i], v[i - columns]) + compare(v[i], v[i + columns]) +
                          has_left[i] * compare(v[i], v[i - 1]) +
                          has_left[i + 1] * compare(v[i], v[i + 1]);
      const float target = field[i] - kPull * votes;
      next[i] = nearest(((1 - rate) * v[i] + rate * target) * kGrid) / kGrid;
    }
  }
}

// The votes are constant between ties, so but for rounding each cell moves one for one with its
// input, and the gradient passes unchanged.
Tensor cut_planes(const Tensor& x) {
  static const auto cut = fg::custom_function(
      "grid cut",
      [loop = fg::SpanLoop<float>("grid cut", cut_plane)](const Tensors& in, Tensors&) {
        return loop(in, {in[0].shape()});
      },
      [](const fg::FunctionContext& context) { return Tensors{context.grads[0]}; });
  return fg::map(cut, 2, {x})[0];
}

Tensor class_scores(const Tensor& x) {
  return log_softmax(flatten(adaptive_avg_pool2d(x, {1}), 1), 1);
}

class Dataset {
 public:
  explicit Dataset(const std::string& prefix)
      : pixels_(read_idx(prefix + "-images-idx3-ubyte.gz", {kSide, kSide})),
        labels_(read_idx(prefix + "-labels-idx1-ubyte.gz", {})) {
    if (std::ssize(pixels_) != size() * kSide * kSide) fg::fail(prefix, " lacks images or labels");
  }
  int64_t size() const { return std::ssize(labels_); }

  // The standardised images and the labels at the `number`th group of `order`.
  std::pair<Tensor, Tensor> batch(const Tensor& order, int64_t number) const {
    std::vector<float> pixels;
    std::vector<int64_t> labels;
    for (const int64_t i :
         slice(order, 0, number * kBatch, (number + 1) * kBatch).values<int64_t>()) {
      const auto first = pixels_.begin() + i * kSide * kSide;
      pixels.insert(pixels.end(), first, first + kSide * kSide);
      labels.push_back(labels_[i]);
    }
    const int64_t count = std::ssize(labels);
    const Tensor images = fg::tensor<float>(pixels, {count, 1, kSide, kSide}) / 255;
    return {(images - kPixelMean) / kPixelSpread, fg::tensor<int64_t>(labels, {count})};
  }

 private:
  std::vector<uint8_t> pixels_;
  std::vector<uint8_t> labels_;
};

struct Settings {
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string load;
  std::string save;
  int64_t epochs = 1;
  int64_t batches = INT64_MAX;  // at most, of training and of testing

  int64_t batches_in(const Dataset& set) const {
    return std::min(batches, (set.size() + kBatch - 1) / kBatch);
  }
};

int64_t positive(const char* text) {
  char* end = nullptr;
  const int64_t value = std::strtoll(text, &end, 10);
  if (*end != '\0' || value < 1) fg::fail("expected a positive whole number, got '", text, "'");
  return value;
}

Settings parse(int argc, char** argv) {
  constexpr const char* kUsage =
      "usage: fashion_mnist [--epochs N] [--batches N] [--load FILE] [--save FILE] [--data FOLDER]";
  const option options[] = {
      {"epochs", required_argument, nullptr, 'e'}, {"batches", required_argument, nullptr, 'b'},
      {"load", required_argument, nullptr, 'l'},   {"save", required_argument, nullptr, 's'},
      {"data", required_argument, nullptr, 'd'},   {}};
  Settings settings;
  for (int found = 0; (found = getopt_long(argc, argv, "", options, nullptr)) != -1;) {
    if (found == '?') fg::fail(kUsage);
    if (found == 'e') settings.epochs = positive(optarg);
    if (found == 'b') settings.batches = positive(optarg);
    if (found == 'l') settings.load = optarg;
    if (found == 's') settings.save = optarg;
    if (found == 'd') settings.data = optarg;
  }
  if (optind != argc) fg::fail(kUsage);
  return settings;
}

void show_progress(int64_t done, int64_t total, double loss) {
  if (done % 20 != 0 && done != total) return;
  const std::string bar(40 * done / total, '#');
  std::fprintf(stderr, "\r[%-40s] %ld/%ld, loss %.3f%s", bar.c_str(), done, total, loss,
               done == total ? "\n" : "");
}

// Returns each batch's loss. The learning rate falls by `fall` after each.
std::vector<float> train(const fg::nn::Sequential& net, fg::nn::Adam& optimizer, double fall,
                         const Dataset& set, const Tensor& order, int64_t batches) {
  std::vector<float> losses;
  double total = 0;
  for (int64_t number = 0; number < batches; ++number) {
    const auto [images, labels] = set.batch(order, number);
    const Tensor loss = nll_loss(net(images), labels);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    optimizer.options.lr = std::max(0.0, optimizer.options.lr - fall);
    total += losses.emplace_back(loss.item<float>());
    show_progress(number + 1, batches, total / static_cast<double>(number + 1));
  }
  return losses;
}

double accuracy(const fg::nn::Sequential& net, const Dataset& set, int64_t batches) {
  const fg::NoGrad no_grad;
  const Tensor order = fg::arange(set.size());
  Tensors hits;
  for (int64_t number = 0; number < batches; ++number) {
    const auto [images, labels] = set.batch(order, number);
    hits.push_back(argmax(net(images), 1) == labels);
  }
  return mean(to(fg::cat(hits), fg::DType::Float64)).item<double>();
}

void run(const Settings& settings) {
  fg::nn::Sequential net(fg::nn::Conv2d(1, 32, {7}, {.stride = {2}, .padding = {1}}), cut_planes,
                         fg::nn::Conv2d(32, 10, {7}, {.padding = {1}}), cut_planes, class_scores);
  if (!settings.load.empty()) net.load_state_dict(fg::load_safetensors(settings.load));
  std::cout << net << std::flush;
  fg::nn::Adam optimizer(net.parameters(), {.lr = kFirstRate});
  const Dataset training(settings.data + "/train");
  const Dataset testing(settings.data + "/t10k");
  const int64_t batches = settings.batches_in(training);
  const double fall =
      kFirstRate / static_cast<double>(batches) / static_cast<double>(settings.epochs);

  for (int64_t epoch = 1; epoch <= settings.epochs; ++epoch) {
    // The file's order is random already, and another program can follow it.
    const Tensor order = epoch == 1 ? fg::arange(training.size()) : fg::randperm(training.size());
    const auto start = std::chrono::steady_clock::now();
    const auto losses = train(net, optimizer, fall, training, order, batches);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    std::printf("epoch %ld: %.1f s, test accuracy %.1f%%, first losses", epoch, time.count(),
                100 * accuracy(net, testing, settings.batches_in(testing)));
    for (size_t i = 0; i < std::min<size_t>(5, losses.size()); ++i) std::printf(" %.5f", losses[i]);
    std::cout << std::endl;
    if (!settings.save.empty()) fg::save_safetensors(settings.save, net.state_dict());
  }
}

}  // namespace

int main(int argc, char** argv) try { run(parse(argc, argv)); } catch (const fg::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
