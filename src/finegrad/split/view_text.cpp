#include "finegrad/split/view_text.h"

#include <optional>
#include <vector>

namespace finegrad {
namespace {

bool moves(const Layout& layout, int dim) {
  return layout->sizes[dim] != 1 && layout->strides[dim] != 0;
}

// Without the dimensions along which it stays in place.
Layout moving_part(const Layout& layout) {
  Dims sizes;
  Dims strides;
  for (int dim = 0; dim < layout->rank(); ++dim) {
    if (!moves(layout, dim)) continue;
    sizes.push_back(layout->sizes[dim]);
    strides.push_back(layout->strides[dim]);
  }
  return {sizes, strides};
}

// The dimension of `tensor` with the longest stride that is at most `distance`; -1 if there is
// none.
int dim_within(const Layout& tensor, int64_t distance) {
  int best = -1;
  for (int dim = 0; dim < tensor->rank(); ++dim) {
    const int64_t stride = tensor->strides[dim];
    if (moves(tensor, dim) && stride <= distance && (best < 0 || stride > tensor->strides[best]))
      best = dim;
  }
  return best;
}

std::string slice_text(int64_t start, int64_t count, int64_t step, int64_t size) {
  const int64_t last = start + (count - 1) * step;
  return (start == 0 ? "" : std::to_string(start)) + ':' +
         (last + step >= size ? "" : std::to_string(last + 1)) +
         (step == 1 ? "" : ':' + std::to_string(step));
}

std::string order_text(const Dims& dims) {
  if (std::ranges::is_sorted(dims)) return {};
  Dims ranks;
  for (const int64_t dim : dims)
    ranks.push_back(std::ranges::count_if(dims, [&](int64_t other) { return other < dim; }));
  return dims.size() == 2 ? ".T" : ".permute(" + list_text(ranks) + ')';
}

std::string subscript_text(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "[" : ", ") + part;
  return text.empty() ? text : text + ']';
}

// Nothing unless integers and slices, and then a permutation, give the view.
std::optional<std::string> index_text(const Layout& tensor, const Layout& view, int64_t offset) {
  Dims starts = Dims::filled(tensor->rank(), 0);
  while (offset != 0) {
    const int dim = dim_within(tensor, offset);
    if (dim < 0 || offset / tensor->strides[dim] >= tensor->sizes[dim]) return std::nullopt;
    starts[dim] = offset / tensor->strides[dim];
    offset %= tensor->strides[dim];
  }
  std::vector<std::string> parts;
  for (const int64_t start : starts) parts.push_back(std::to_string(start));
  Dims used;
  for (int own = 0; own < view->rank(); ++own) {
    const int dim = dim_within(tensor, view->strides[own]);
    if (dim < 0 || view->strides[own] % tensor->strides[dim] != 0) return std::nullopt;
    const int64_t step = view->strides[own] / tensor->strides[dim];
    if (std::ranges::count(used, dim) != 0 ||
        starts[dim] + (view->sizes[own] - 1) * step >= tensor->sizes[dim]) {
      return std::nullopt;
    }
    used.push_back(dim);
    parts[dim] = slice_text(starts[dim], view->sizes[own], step, tensor->sizes[dim]);
  }
  while (!parts.empty() && parts.back() == ":") parts.pop_back();
  return subscript_text(parts) + order_text(used);
}

std::string strided_text(const Layout& tensor, const Layout& view, int64_t offset) {
  if (tensor->contiguous && view->numel == tensor->numel && view->dense) {
    Dims strides = view->strides;
    std::ranges::sort(strides, std::greater());
    Dims sizes = strides;
    Dims order;
    for (int dim = 0; dim < view->rank(); ++dim) {
      order.push_back(std::ranges::find(strides, view->strides[dim]) - strides.begin());
      sizes[order.back()] = view->sizes[dim];
    }
    return ".view(" + list_text(sizes) + ')' + order_text(order);
  }
  return ".as_strided((" + list_text(view->sizes) + "), (" + list_text(view->strides) + "), " +
         std::to_string(offset) + ')';
}

// As in "[:, None]", if a dimension after the first that moves does not.
std::string new_axes_text(const Layout& view) {
  std::vector<std::string> parts;
  for (int dim = 0; dim < view->rank(); ++dim) {
    if (moves(view, dim) || !parts.empty()) parts.emplace_back(moves(view, dim) ? ":" : "None");
  }
  return std::ranges::count(parts, "None") == 0 ? "" : subscript_text(parts);
}

bool is_broadcast_of(const Layout& tensor, const Layout& view) {
  if (!broadcasts_to(tensor->sizes, view->sizes)) return false;
  const Layout stretched = tensor.broadcast(view->sizes);
  for (int dim = 0; dim < view->rank(); ++dim) {
    if (view->sizes[dim] != 1 && stretched->strides[dim] != view->strides[dim]) return false;
  }
  return true;
}

}  // namespace

std::string view_text(const Layout& tensor, const Layout& view, int64_t offset) {
  if (view->numel == 0) return tensor->numel == 0 ? "" : "[:0]";
  if (offset == 0 && (tensor->numel == 1 || is_broadcast_of(tensor, view))) return {};
  const Layout moving = moving_part(view);
  const std::optional<std::string> index = index_text(tensor, moving, offset);
  return (index ? *index : strided_text(tensor, moving, offset)) + new_axes_text(view);
}

std::string type_text(DType dtype, const Layout& layout) {
  return std::string(name_of(dtype)) + '[' + list_text(layout->sizes) + ']';
}

std::string list_text(const Dims& numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return text;
}

}  // namespace finegrad
