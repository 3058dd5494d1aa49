// Loops over runs of like neurons, each of which reads arbitrary rows of a tile. A tile has a row
// for each neuron, and a lane in each row for each of a few samples.
#pragma once

#include <cstdint>

namespace finegrad::kernels {

enum class Activation : uint8_t {
#define FINEGRAD_ACTIVATION(Enum, ...) Enum,
#include "finegrad/kernels/activation_table.inc"
};
inline constexpr const char* kActivationNames[] = {
#define FINEGRAD_ACTIVATION(Enum, name, ...) name,
#include "finegrad/kernels/activation_table.inc"
};
inline constexpr int kActivationCount = sizeof(kActivationNames) / sizeof(kActivationNames[0]);

// How a neuron joins its terms. Saved networks hold these numbers. Of tied terms the first is
// chosen, and a NaN is passed on.
enum class Aggregation : uint8_t { Sum, Mean, Product, Max, Min, MaxAbs, Median };
inline constexpr const char* kAggregationNames[] = {"sum", "mean",   "product", "max",
                                                    "min", "maxabs", "median"};

// The kinds of tile, narrowest first. They are the same for every SIMD target.
inline constexpr int kTileKinds = 4;
constexpr int64_t lanes_of(int kind, int64_t element_size) {
  return kind == 0 ? 1 : (16 << kind) / element_size;
}

// Neuron i of a run has the links from first[i] up to last[i]. Link k is the row rows[k], weighted
// by weight[edges[k]].
struct Links {
  const int32_t* first;
  const int32_t* last;
  const int32_t* rows;
  const int32_t* edges;
};

// An activation. A row is a multiple of 32 bytes, and `results` may be `totals`.
template <class T>
struct Formula {
  T (*of_one)(T total);
  T (*back_one)(T total, T result, T grad);
  void (*of_row)(int64_t lanes, const T* totals, T* results);
  void (*back_row)(int64_t lanes, const T* totals, const T* results, T* grads);
};

// The pointers to rows are at the run's first neuron. Sums may read earlier neurons of the run.
template <class T>
struct Neurons {
  int64_t count;
  Links links;
  const int32_t* units;  // each neuron's place among the biases
  const double* gains;
  const Formula<T>* activation;  // null for the identity
  const T* weight;
  T* totals;  // the same as `values` if no gradient reads them
  T* values;
};

template <class T>
struct NeuronGradients {
  const T* tile;  // where the links lead: to the gradients of the terms that read a neuron
  T* rows;        // of the run's totals
  bool seeded;    // those rows come with a gradient of the values
  T* weight;      // a tile of one lane sets these two, and any other adds to them
  T* bias;        // may be null
};

template <class T>
struct NeuronKernels {
  struct ForTile {
    // values = activation(bias + gain * the sum of the links' terms)
    void (*sum)(Neurons<T> run, const T* bias, const T* tile);
    // From the last neuron to the first. [whether it computes the rows, or only reads them]
    // [whether it gives the weights their gradients]
    void (*collect[2][2])(Neurons<T> run, NeuronGradients<T> grads);
  };
  ForTile tiles[kTileKinds][2];  // [kind][whether the activation is tanh]

  // As `sum`, for a product, or for a choice among one or more terms.
  void (*aggregate)(Aggregation how, int64_t lanes, const Neurons<T>& run, const T* bias,
                    const T* tile);
  // From the totals' gradients, those of the terms: a row for each link, or for each neuron if its
  // terms are summed.
  void (*spread)(Aggregation how, int64_t lanes, const Neurons<T>& run, const T* tile,
                 const T* grads, T* term_grads);

  Formula<T> activations[kActivationCount];
};

template <class T>
inline constinit NeuronKernels<T> active_neurons = {};

// Each fills its part of `active_neurons` for the target that Highway has chosen.
void install_neuron_sums();
void install_neuron_aggregations();
void install_neuron_activations();

}  // namespace finegrad::kernels
