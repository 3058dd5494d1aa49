// Times ops on a device by that device's events, because the host only launches them.
#pragma once

#include <c10/core/Event.h>

#include <optional>
#include <unordered_map>
#include <vector>

#include "finegrad/track/log.h"

namespace finegrad::libtorch {

class DeviceTimes {
 public:
  explicit DeviceTimes(track::Log& log) : log_(log) {}

  // Marks where an op starts on the device's current stream. Nothing if it has no events.
  std::optional<c10::Event> start(c10::Device device) {
    if (device.is_cpu() || device.is_meta()) return std::nullopt;
    auto [entry, is_new] = origins_.try_emplace(device);
    if (is_new) entry->second = origin_on(device);
    return entry->second ? std::optional(mark(device)) : std::nullopt;
  }

  void end(track::Id op, c10::Device device, c10::Event start) {
    pending_.push_back({op, device, std::move(start), mark(device)});
    if (pending_.size() == kMostPending) settle();
  }

  // Waits for the ops so far, and gives the log their times.
  void settle() {
    for (const Pending& op : pending_) {
      op.end.synchronize();
      const Origin& origin = *origins_.at(op.device);
      log_.set_device_times(op.id, origin.time_of(op.start), origin.time_of(op.end));
    }
    pending_.clear();
  }

 private:
  static constexpr size_t kMostPending = 8192;

  // An event whose time on the log's clock is known.
  struct Origin {
    c10::Event event;
    int64_t time;

    int64_t time_of(const c10::Event& later) const {
      return time + static_cast<int64_t>(event.elapsedTime(later) * 1e6);
    }
  };
  struct Pending {
    track::Id id;
    c10::Device device;
    c10::Event start, end;
  };

  static c10::Event mark(c10::Device device) {
    c10::Event event(device.type(), c10::EventFlag::BACKEND_DEFAULT);
    event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    return event;
  }

  std::optional<Origin> origin_on(c10::Device device) const {
    try {
      c10::Event event = mark(device);
      event.synchronize();
      return Origin{std::move(event), log_.now()};
    } catch (const c10::Error&) {
      TORCH_WARN("libtorch::Track: ", device, " has no events, so its ops have their launch times");
      return std::nullopt;
    }
  }

  track::Log& log_;
  std::unordered_map<c10::Device, std::optional<Origin>> origins_;
  std::vector<Pending> pending_;
};

}  // namespace finegrad::libtorch
