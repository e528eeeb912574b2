// The state that an agent's workers share, and the state that one worker's clients and servers share.
#pragma once

#include "p2p/device_copy.h"
#include "p2p/stager.h"

namespace shoal::p2p {

// The notifications that have arrived and have not been collected.
class NotificationQueue {
 public:
  void add(std::vector<std::string>& texts) {
    std::lock_guard lock(mutex_);
    std::ranges::move(texts, std::back_inserter(texts_));
    texts.clear();
    is_empty_ = false;
  }

  std::vector<std::string> collect() {
    std::lock_guard lock(mutex_);
    is_empty_ = true;
    return std::exchange(texts_, {});
  }

  bool is_empty() const { return is_empty_; }

 private:
  std::mutex mutex_;
  std::vector<std::string> texts_;
  std::atomic<bool> is_empty_ = true;
};

struct AgentState {
  ChangeSignal changes;
  Registry registry;
  Stager stager;
  NotificationQueue notifications;
};

struct WorkerState {
  AgentState& agent;
  const std::shared_ptr<Doorbell> bell = std::make_shared<Doorbell>();
  uint64_t next_id = random_secret()[0];  // random, so that the two sides' channel ids differ
  DeviceQueues device_queues;
  // The worker passes these on at the end of each round.
  std::vector<std::string> notifications;
  std::vector<std::shared_ptr<Job>> to_notify;
};

}  // namespace shoal::p2p
