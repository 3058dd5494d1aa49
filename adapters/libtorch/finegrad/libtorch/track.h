// Tracks the tensors of an unchanged libtorch program: when each is made, saved, read and freed.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "finegrad/track/log.h"
#include "finegrad/track/show/show.h"

namespace finegrad::libtorch {

class Source;

// Records the ops of the thread that makes it, and the backward passes that this starts, until
// `stop` or its end. Both belong on that thread. A process has one at a time.
class Track {
 public:
  // Parameters and buffers, by their paths in a model.
  using Named = std::vector<std::pair<std::string, at::Tensor>>;

  explicit Track(const Named& parameters = {}, int64_t max_events = track::kMaxEvents);
  // `model` is a torch::nn::Module, or a holder of one or a pointer to one.
  template <class Model>
    requires(!std::convertible_to<Model, Named>)
  explicit Track(const Model& model, int64_t max_events = track::kMaxEvents)
      : Track(members_of(model), max_events) {}
  Track(const Track&) = delete;
  Track& operator=(const Track&) = delete;
  ~Track();

  // Names the storage of `tensor` in the report.
  void name(const at::Tensor& tensor, std::string_view name);
  void stop();
  // Of what has been recorded so far.
  track::Report report() const;

 private:
  template <class Model>
  static Named members_of(const Model& model) {
    if constexpr (requires { model.named_parameters(); }) {
      Named named;
      for (const auto& members : {model.named_parameters(), model.named_buffers()}) {
        for (const auto& member : members) named.emplace_back(member.key(), member.value());
      }
      return named;
    } else {
      return members_of(*model);
    }
  }

  std::shared_ptr<Source> source_;
  bool is_running_ = true;
};

}  // namespace finegrad::libtorch
