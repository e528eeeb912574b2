#pragma once

#include "p2p/stager.h"

namespace shoal::p2p {

// Notifications that have come and not been collected.
class Tray {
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

// What an agent's lanes share.
struct Commons {
  News news;
  Registry registry;
  Stager stager;
  Tray tray;
};

// What a lane's clients and servers share.
struct Desk {
  Commons& commons;
  const std::shared_ptr<Bell> bell = std::make_shared<Bell>();
  uint64_t next_id = random_secret()[0];  // so that the two sides' channels differ
  // The lane passes these on once it has flushed its links.
  std::vector<std::string> notifications;
  std::vector<std::shared_ptr<Job>> to_notify;
};

}  // namespace shoal::p2p
