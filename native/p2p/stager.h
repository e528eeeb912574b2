// Queues the staged path's copies between a device and pinned host buffers. A Python thread makes them, with
// torch, which knows every kind of device.
#pragma once

#include "base/descriptor.h"
#include "p2p/protocol.h"

namespace shoal::p2p {

// A chunk in a staging buffer, where its ranges lie one after the other.
struct Stage {
  // `fetch` copies from the device, `store` copies to it, and `allocate` only provides the buffer.
  enum class Task : uint8_t { allocate, fetch, store };

  void finish(std::byte* used_buffer, std::string error) {
    buffer = used_buffer;
    failure = std::move(error);
    is_busy = false;
    bell->ring();
  }

  Task task;
  std::vector<Range> ranges;
  std::byte* buffer = nullptr;  // of Job::kMaxChunkSize bytes; if null, the copying thread allocates one
  std::string failure;
  std::atomic<bool> is_busy = false;
  std::shared_ptr<Doorbell> bell;
};

// Buffers are reused, so there are never more than there can be chunks in flight.
class Stager {
 public:
  void submit(const std::shared_ptr<Stage>& stage, Stage::Task task) {
    std::lock_guard lock(mutex_);
    if (!stage->buffer && !free_.empty()) {
      stage->buffer = free_.back();
      free_.pop_back();
    }
    if (task == Stage::Task::allocate && stage->buffer) return;
    stage->task = task;
    stage->is_busy = true;
    queue_.push_back(stage);
    filled_.notify_one();
  }

  void give_back(std::byte* buffer) {
    std::lock_guard lock(mutex_);
    if (buffer) free_.push_back(buffer);
  }

  // Waits for the next stages to copy. An empty batch means that the agent has closed.
  std::vector<std::shared_ptr<Stage>> next_batch() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return is_closed_ || !queue_.empty(); });
    std::vector<std::shared_ptr<Stage>> batch;
    for (; !is_closed_ && !queue_.empty() && batch.size() < kBatch; queue_.pop_front())
      batch.push_back(queue_.front());
    return batch;
  }

  void close() {
    std::lock_guard lock(mutex_);
    is_closed_ = true;
    filled_.notify_all();
  }

 private:
  // A batch is small, so that the links can send its chunks while the next ones are copied.
  static constexpr size_t kBatch = 4;

  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<std::shared_ptr<Stage>> queue_;
  std::vector<std::byte*> free_;
  bool is_closed_ = false;
};

}  // namespace shoal::p2p
