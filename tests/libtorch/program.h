// A function of finegrad's tensors given as text, so that tests can write bodies in Python.
#pragma once

#include <string>

#include "finegrad/finegrad.h"

// Each line is an op and its operands, and adds a value after the arguments. The last line lists
// the results.
class Program {
 public:
  explicit Program(std::string text) : text_(std::move(text)) {}
  finegrad::Tensors operator()(finegrad::Tensors values) const;

 private:
  std::string text_;
};
