// Reaches each library that finegrad links, and succeeds if a gradient comes out right.
#include <finegrad/finegrad.h>

int main(int /*argc*/, char** argv) {
  const finegrad::nn::Conv2d layer(1, 2, {3});
  sum(layer(finegrad::ones({1, 4, 4}))).backward();
  finegrad::save_safetensors(argv[1], {{"gradient", layer.weight.grad()}});
  return all(finegrad::load_safetensors(argv[1]).at("gradient") == 4) ? 0 : 1;
}
