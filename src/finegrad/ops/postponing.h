// What lets a node give some of its operands their gradients now, and the others later.
#pragma once

#include "finegrad/ops/backward.h"
#include "finegrad/ops/function.h"

namespace finegrad {

// Runs the node's rule, of whose wanted operands those marked `later` may wait. If they do, it
// returns true and keeps only what they need: the rule is then run again, for them alone.
bool run_first_half(Backward& b, const std::vector<bool>& later);

// Frees all that the node holds for its rule, which can then run no more.
void release(Node& node);

// The custom function of a hub node; null for any other.
Function* function_of(const Node& node);
Function& function_of(const Payload& call);
// The payload of a hub, with another function.
std::shared_ptr<Payload> with_function(const Payload& call, std::shared_ptr<Function> function);

// The parts of `run_first_half` that belong to single rules.
bool run_function_half(Backward& b, const std::vector<bool>& later);
void keep_for_operand(Node& elementwise, size_t operand);
extern const Rule kProduct;

}  // namespace finegrad
