// The planner's passes, in the order in which they run. Each has a file of its name.
#pragma once

#include "finegrad/plan/builder.h"
#include "finegrad/plan/compile.h"

namespace finegrad::plan {

// Turns `total = total + v` and `a[k] = a[k] + v` into additions in place, in the same order.
void regroup(Trace& trace, Request& request);

// For each instruction, whether it is part of a sum that `rename` should keep in place.
std::vector<bool> choose_sums(Trace& trace);

// Follows what each element holds, so that only true dependences remain. Without `forward_copies`,
// every copy and store is made, and so is what a loop works out anew in each turn.
void rename(Trace trace, const Request& request, bool forward_copies, Builder& builder);

// Drops the tasks that nothing needs.
void prune(Graph& graph);

// Copies into the arena each small part of an input that is read many times. There it batches with
// computed values, and is laid out to suit its readers. A transposed factor of many products is
// transposed once.
void stage_inputs(Builder& builder);

// Gives each elementwise task a formula and, if `merge`, takes into it the tasks that only it
// reads.
void fuse(Graph& graph, bool merge);

// Batches like tasks, if `batch`. With `reverse`, lanes that are free to are put last first, which
// lines a reverse sweep's lanes up with those of its forward plan. Without `for_cache`, batches are
// as wide as they can be.
Schedule schedule(const Graph& graph, bool batch, bool reverse, bool for_cache = true);
// Whether two lanes may add to the same element.
bool sums_may_meet(const Graph& graph, const Batch& batch);

// Lets the first sum into a large cell replace the zeros that it would have been added to.
void drop_fills(const Graph& graph, Schedule& steps);

// Gives each value a location, and returns the size of the arena. Without `optimise`, elements are
// always innermost and no memory is reused. `reverse` is as for `schedule`.
int64_t lay_out(Graph& graph, const Schedule& steps, bool optimise, bool reverse);

// Splits off the few lanes at the ends of a batch that keep the others from being evenly spaced.
void peel(const Graph& graph, Schedule& steps);

void lower(const Graph& graph, const Schedule& steps, const Request& request, Program& program);

}  // namespace finegrad::plan
