// Calls that share mailboxes must run in order, even on different streams.
#pragma once

#include <optional>

#include "device/stream.h"

namespace shoal::direct {

class CallOrder {
 public:
  explicit CallOrder(const device::Device& device) : after_last_(device), in_graph_(device) {}

  // Makes `stream` wait for the earlier calls, and then runs `queue_call`. Returns whether it was captured.
  bool run(const device::Stream& stream, auto queue_call) {
    const bool is_capturing = stream.is_capturing();
    std::optional<device::Handle>& last = is_capturing ? last_captured_ : last_;
    // A graph cannot depend on work outside it, and need not: torch synchronizes the device before a capture.
    if (last && last != stream.handle) {
      const device::Stream earlier{stream.device, *last};
      if (!is_capturing) stream.wait(after_last_);
      if (is_capturing && earlier.is_capturing()) stream.wait(in_graph_.record(earlier));
    }
    queue_call();
    if (!is_capturing) after_last_.record(stream);
    last = stream.handle;
    return is_capturing;
  }

 private:
  device::Event after_last_, in_graph_;
  std::optional<device::Handle> last_, last_captured_;
};

}  // namespace shoal::direct
