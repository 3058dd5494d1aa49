// The neuron_dag workload by hand, at its batch size.
#include "neuron_dag.h"

extern "C" void neuron_dag_forward(int64_t count, const int64_t* sources, const float* x,
                                   const float* weight, const float* bias, float* values,
                                   float* out) {
  NeuronDag<32>::forward(count, sources, x, weight, bias, values, out);
}

extern "C" void neuron_dag_backward(int64_t count, const int64_t* sources, const float* weight,
                                    const float* values, const float* grad, float* grad_x,
                                    float* grad_weight, float* grad_bias) {
  NeuronDag<32>::backward(count, sources, weight, values, grad, grad_x, grad_weight, grad_bias);
}
