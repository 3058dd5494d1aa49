#include "finegrad/export/gradients.h"

#include "finegrad/autograd/grad.h"
#include "finegrad/ops/create.h"
#include "finegrad/tensor/error.h"

namespace finegrad::exporting {
namespace {

// A host needs some sweeps before it can guard one.
constexpr int kAttempts = 4;
// Up to this many roots, each choice of them has a plan; up to that many, each one alone.
constexpr size_t kFewRoots = 3;
constexpr size_t kSomeRoots = 8;

std::vector<std::vector<bool>> choices_of(size_t roots) {
  std::vector choices(1, std::vector(roots, true));
  for (size_t mask = 1; roots <= kSomeRoots && mask + 1 < size_t{1} << roots; ++mask) {
    if (roots > kFewRoots && !std::has_single_bit(mask)) continue;
    std::vector<bool>& seeded = choices.emplace_back();
    for (size_t root = 0; root < roots; ++root) seeded.push_back((mask >> root & 1) != 0);
  }
  return choices;
}

std::optional<BackwardPlan> plan_backward(const CallPlan& plan, const CallPlan::Part& part,
                                          std::span<const Tensor> storages, const Tensor& arena,
                                          const std::vector<bool>& seeded) {
  Tensors saved = {arena};
  for (const Id storage : part.saved) saved.push_back(storages[storage]);
  Tensors seeds(seeded.size());
  for (size_t i = 0; i < seeds.size(); ++i) {
    const CallPlan::RootRecord& root = plan.roots[part.roots[i]];
    if (seeded[i]) seeds[i] = ones({root.size}, storages[root.storage].dtype());
  }
  std::vector<Edge> edges;
  for (const Id input : part.inputs) edges.push_back(make_leaf(storages[input]).edge());
  const std::vector<bool> wanted(edges.size(), true);

  const NoGrad no_graph;
  const plan::Program* earlier = part.backward->program();
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const Tensors gradients = part.backward->backward({seeds, saved, wanted, edges});
    if (part.backward->program() == earlier) continue;
    BackwardPlan found{seeded, {}, part.backward->program()->source};
    for (const Tensor& gradient : gradients) found.reached.push_back(gradient.defined());
    return found;
  }
  return {};
}

}  // namespace

std::optional<std::vector<std::vector<BackwardPlan>>> plan_backwards(
    const CallPlan& plan, std::span<const Tensor> examples) {
  std::vector<std::byte*> bases;
  Tensors storages;
  for (const Tensor& example : examples) {
    bases.push_back(example.view().data());
    storages.push_back(whole(Ref(&example.storage())));
  }
  const ProgramRun run(*plan.program, bases, plan.options);
  if (run.miss) fail("a second call on the same arguments went another way: ", run.miss->reason);
  for (const Ref<Storage>& output : run.outputs) storages.push_back(whole(output));

  std::vector<std::vector<BackwardPlan>> all;
  for (const CallPlan::Part& part : plan.parts) {
    all.emplace_back();
    for (const std::vector<bool>& seeded : choices_of(part.roots.size())) {
      std::optional<BackwardPlan> found =
          plan_backward(plan, part, storages, whole(run.arena), seeded);
      if (!found) return {};
      all.back().push_back(std::move(*found));
    }
  }
  return all;
}

}  // namespace finegrad::exporting
