// A queue that hands the tokens of finished requests to a thread that waits for them.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "base/clock.h"

namespace shoal {

class CompletionQueue {
 public:
  void push(uint64_t token) {
    {
      std::lock_guard lock(mutex_);
      tokens_.push_back(token);
    }
    filled_.notify_one();
  }

  std::optional<uint64_t> pop(Duration timeout) {
    std::unique_lock lock(mutex_);
    if (!filled_.wait_for(lock, timeout, [&] { return !tokens_.empty(); })) return std::nullopt;
    const uint64_t token = tokens_.front();
    tokens_.pop_front();
    return token;
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<uint64_t> tokens_;
};

}  // namespace shoal
