#include "finegrad/track/scope.h"

#include <iostream>

#include "finegrad/tensor/error.h"
#include "finegrad/track/source.h"

namespace finegrad::track {

Scope::Scope(int64_t max_events)
    : log_(std::make_shared<Log>(max_events)), source_(std::make_unique<Source>(log_)) {
  if (observer != nullptr) {
    fail(
        "track: expected one scope at a time on a thread, but another is recording; stop it first");
  }
  observer = source_.get();
}

Scope::Scope(const nn::Module& model, int64_t max_events) : Scope(max_events) {
  parameters_ = model.state_dict();
  for (const auto& entry : parameters_) {
    log_->set_parameter(source_->id_of(entry.second.view()), entry.first);
  }
  name_gradients();
}

Scope::~Scope() { stop(); }

void Scope::name_gradients() {
  for (const auto& entry : parameters_) {
    if (const Tensor gradient = entry.second.grad(); gradient.defined()) {
      log_->set_parameter(source_->id_of(gradient.view()), entry.first, "grad");
    }
  }
}

void Scope::name(const Tensor& tensor, std::string_view name) {
  if (!tensor.defined())
    fail<ValueError>("track: expected a tensor to name '", name, "', got none");
  const Id id = source_->id_of(tensor.view());
  if (id == kNone && log_->warning().empty()) {
    fail<ValueError>("track: expected a tensor that the log has seen, but '", name,
                     "' is not one; name it before the scope stops");
  }
  log_->set_name(id, name);
}

void Scope::stop() {
  if (std::exchange(is_stopped_, true)) return;
  source_->settle();
  name_gradients();
  if (observer == source_.get()) observer = nullptr;
  log_->stop();
  parameters_.clear();
  if (const std::string warning = log_->warning(); !warning.empty()) std::cerr << warning << '\n';
}

Report Scope::report() {
  source_->settle();
  name_gradients();
  return analyse(*log_);
}

}  // namespace finegrad::track
