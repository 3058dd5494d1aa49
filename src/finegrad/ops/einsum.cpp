// Einstein summation. Each pair of operands is arranged as two stacks of matrices and multiplied.
#include <array>
#include <string>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/products.h"

namespace finegrad {
namespace {

// One for each dimension: a letter, or for those of an ellipsis a digit, counting from its right.
using Labels = std::string;
using Sizes = std::array<int64_t, 128>;  // by label

struct Term {
  Tensor values;
  Labels labels;
};

bool has(std::string_view labels, char label) { return labels.find(label) != Labels::npos; }

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

template <class F>
Labels those(const Labels& labels, const F& test) {
  Labels kept;
  std::copy_if(labels.begin(), labels.end(), std::back_inserter(kept), test);
  return kept;
}

// The labels of one subscript, whose ellipsis stands for `hidden` dimensions.
Labels read_labels(std::string_view subscript, int hidden) {
  Labels labels(subscript);
  const size_t dots = labels.find("...");
  if (dots != Labels::npos) labels.erase(dots, 3);
  expect(std::ranges::all_of(labels, is_letter), "einsum", "letters and one ellipsis", subscript);
  for (int i = 0; dots != Labels::npos && i < hidden; ++i) {
    labels.insert(dots, 1, static_cast<char>('0' + i));
  }
  return labels;
}

// Takes the diagonal wherever a label repeats.
Term read_term(std::string_view subscript, const Tensor& operand) {
  Term term{operand,
            read_labels(subscript, operand.rank() + 3 - static_cast<int>(subscript.size()))};
  expect(std::ssize(term.labels) == operand.rank(), "einsum", "a label for each dimension",
         subscript, " for shape ", operand.shape());
  for (int64_t i = 0; i < std::ssize(term.labels);) {
    const char label = term.labels[i];
    const auto twin = static_cast<int64_t>(term.labels.rfind(label));
    if (twin == i) {
      ++i;
      continue;
    }
    expect(term.values.size(i) == term.values.size(twin), "einsum",
           "equal sizes for a repeated label", subscript, " for shape ", operand.shape());
    term.values = diagonal(term.values, 0, i, twin);
    term.labels.erase(twin, 1).erase(i, 1).push_back(label);
  }
  return term;
}

Dims shape_of(const Labels& labels, const Sizes& sizes) {
  Dims shape;
  for (const char label : labels) shape.push_back(sizes[label]);
  return shape;
}

// Stretches dimensions of size 1 to the size that their label has elsewhere.
Sizes broadcast_terms(std::vector<Term>& terms) {
  Sizes sizes;
  sizes.fill(1);
  for (const Term& term : terms) {
    for (int i = 0; i < term.values.rank(); ++i) {
      if (term.values.size(i) != 1) sizes[term.labels[i]] = term.values.size(i);
    }
  }
  for (Term& term : terms) term.values = expand(term.values, shape_of(term.labels, sizes));
  return sizes;
}

Term sum_all_but(const Term& term, const Labels& kept) {
  Dims dims;
  for (int i = 0; i < term.values.rank(); ++i) {
    if (!has(kept, term.labels[i])) dims.push_back(i);
  }
  if (dims.empty()) return term;
  return {sum(term.values, dims), those(term.labels, [&](char c) { return has(kept, c); })};
}

Tensor arrange(const Term& term, const Labels& order) {
  Dims dims;
  for (const char label : order) dims.push_back(static_cast<int64_t>(term.labels.find(label)));
  return permute(term.values, dims);
}

// The product of two terms, summed over the labels that are not `kept`.
Term contract(const Term& first, const Term& second, const Labels& kept, const Sizes& sizes) {
  const Term a = sum_all_but(first, kept + second.labels);
  const Term b = sum_all_but(second, kept + first.labels);
  const Labels batch = those(a.labels, [&](char c) { return has(b.labels, c) && has(kept, c); });
  const Labels inner = those(a.labels, [&](char c) { return !has(kept, c); });
  const Labels rows = those(a.labels, [&](char c) { return !has(b.labels, c); });
  const Labels columns = those(b.labels, [&](char c) { return !has(a.labels, c); });
  const auto matrices = [&](const Term& term, const Labels& down, const Labels& across) {
    Dims shape = shape_of(batch, sizes);
    for (const Labels* side : {&down, &across}) {
      shape.push_back(Layout::contiguous(shape_of(*side, sizes))->numel);
    }
    return reshape(arrange(term, batch + down + across), shape);
  };
  const Tensor left = matrices(a, rows, inner);
  const Tensor right = matrices(b, inner, columns);
  const Labels labels = batch + rows + columns;
  return {reshape(inner.empty() ? left * right : matmul(left, right), shape_of(labels, sizes)),
          labels};
}

// Without an arrow, the ellipsis and then, in alphabetical order, the letters that occur once.
Labels output_labels(const std::string& equation, size_t arrow, const std::vector<Term>& terms) {
  Labels used;
  for (const Term& term : terms) used += term.labels;
  int hidden = 0;
  while (has(used, static_cast<char>('0' + hidden))) ++hidden;
  if (arrow == Labels::npos) {
    Labels once = those(
        equation, [&](char c) { return is_letter(c) && equation.find(c) == equation.rfind(c); });
    std::ranges::sort(once);
    return read_labels("..." + once, hidden);
  }
  Labels output = read_labels(std::string_view(equation).substr(arrow + 2), hidden);
  for (const char label : output) {
    expect(has(used, label) && output.find(label) == output.rfind(label), "einsum",
           "distinct output labels that the operands have", equation);
  }
  return output;
}

}  // namespace

Tensor einsum(std::string_view equation, std::span<const Tensor> operands) {
  const std::string text = those(std::string(equation), [](char c) { return c != ' '; });
  const size_t arrow = text.find("->");
  std::string_view inputs = std::string_view(text).substr(0, arrow);
  expect(std::ranges::count(inputs, ',') + 1 == std::ssize(operands), "einsum",
         "a subscript for each operand", equation, " for ", operands.size());
  std::vector<Term> terms;
  for (const Tensor& operand : operands) {
    expect_floating("einsum", operand);
    expect_same_dtype("einsum", operands[0], operand);
    const std::string_view subscript = inputs.substr(0, inputs.find(','));
    terms.push_back(read_term(subscript, operand));
    inputs.remove_prefix(std::min(subscript.size() + 1, inputs.size()));
  }
  const Sizes sizes = broadcast_terms(terms);
  const Labels output = output_labels(text, arrow, terms);
  Term result = terms[0];
  for (size_t next = 1; next < terms.size(); ++next) {
    Labels kept = output;
    for (size_t later = next + 1; later < terms.size(); ++later) kept += terms[later].labels;
    result = contract(result, terms[next], kept, sizes);
  }
  return arrange(sum_all_but(result, output), output);
}

}  // namespace finegrad
