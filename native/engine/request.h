// What collectives, sends and receives have in common while the engine runs them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "base/buffer.h"
#include "base/completion_queue.h"
#include "base/error.h"

namespace shoal {

// Measures how long something has made no progress. It is asked only now and then, so hot paths read no
// clock.
class StallTimer {
 public:
  Duration measure(uint64_t progress, Time now) {
    if (!since_ || progress != progress_) since_ = now;
    progress_ = progress;
    return now - *since_;
  }

 private:
  std::optional<Time> since_;
  uint64_t progress_ = 0;
};

// A collective, a send or a receive. Once it is done its buffers are not touched again, and its results can
// be read without the engine's lock.
struct Request {
  virtual ~Request() = default;
  bool done() const { return finished.load(std::memory_order_acquire); }

  std::function<void()> on_success;  // the last step, on whichever thread ends it
  std::optional<Error> error;
  int source = -1;  // who sent what a receive got

  // Only the engine uses these.
  std::atomic<bool> finished = false;
  std::shared_ptr<CompletionQueue> watcher;
  uint64_t token = 0;
  StallTimer stall;
};

// Finishes requests, and counts the pending ones that a completion queue is watching.
struct RequestTracker {
  void finish(Request& request, std::optional<Error> error = std::nullopt) {
    if (!error && request.on_success) request.on_success();
    request.error = std::move(error);
    request.finished.store(true, std::memory_order_release);
    if (!request.watcher) return;
    --watched;
    request.watcher->push(request.token);
  }

  size_t watched = 0;
};

}  // namespace shoal
