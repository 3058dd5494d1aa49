// Walks that no strides describe, as indices into one dimension of a view.
#pragma once

#include "finegrad/export/views.h"

namespace finegrad::exporting {

// How values meet what they are written to. Of several lanes that store in one place the last
// stays; within a lane, PyTorch gives all of them the gradient.
struct Writing {
  Write write;
  int lanes;  // how many of the walk's dimensions, from the first, are lanes
};

// Each address is moved on by `shift`, if there is one. It broadcasts to the walk.
Term gather(Writer& out, const Numbered& source, const Walk& walk,
            const std::optional<Term>& shift);

// Changes `target` in place.
void scatter(Writer& out, Writing how, const Numbered& target, const Walk& walk,
             const std::optional<Term>& shift, const Term& values);

// Whether two positions have the same address.
bool meets_itself(const Walk& walk);

}  // namespace finegrad::exporting
