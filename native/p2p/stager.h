// Has device memory copied to and from pinned buffers, by a thread of the caller's that knows the device.
#pragma once

#include "base/descriptor.h"
#include "p2p/protocol.h"

namespace shoal::p2p {

// A chunk's stay in a buffer, where its ranges lie one after the other.
struct Stage {
  enum class Task : uint8_t { allocate, fetch, store };

  Task task;
  std::vector<Range> ranges;
  std::byte* buffer = nullptr;  // of Job::kLargestChunk bytes; if null, whoever does the task brings one
  std::string failure;
  std::atomic<bool> is_busy = false;
  std::shared_ptr<Bell> bell;
};

// Buffers are reused, and no more are made than chunks may be under way.
class Stager {
 public:
  void order(const std::shared_ptr<Stage>& stage, Stage::Task task) {
    std::lock_guard lock(mutex_);
    if (!stage->buffer && !free_.empty()) {
      stage->buffer = free_.back();
      free_.pop_back();
    }
    if (task == Stage::Task::allocate && stage->buffer) return;
    stage->task = task;
    stage->is_busy = true;
    orders_.push_back(stage);
    filled_.notify_one();
  }

  void give_back(std::byte* buffer) {
    std::lock_guard lock(mutex_);
    if (buffer) free_.push_back(buffer);
  }

  // Waits for orders. None means that the agent has closed.
  std::vector<std::shared_ptr<Stage>> next_orders() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return is_closed_ || !orders_.empty(); });
    std::vector<std::shared_ptr<Stage>> batch;
    for (; !is_closed_ && !orders_.empty() && batch.size() < kBatch; orders_.pop_front())
      batch.push_back(orders_.front());
    return batch;
  }

  static void finish(Stage& stage, std::byte* buffer, std::string failure) {
    stage.buffer = buffer;
    stage.failure = std::move(failure);
    stage.is_busy = false;
    stage.bell->ring();
  }

  void close() {
    std::lock_guard lock(mutex_);
    is_closed_ = true;
    filled_.notify_all();
  }

 private:
  // Few, so that the links have the first while the next are copied.
  static constexpr size_t kBatch = 4;

  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<std::shared_ptr<Stage>> orders_;
  std::vector<std::byte*> free_;
  bool is_closed_ = false;
};

}  // namespace shoal::p2p
