// What an algorithm runs on: messages to ranks, over one channel each way per pair.
//
// Algorithms see no errors. When a message goes wrong its context stops for good and shows it as its `fault`,
// and the group decides what that means.
#pragma once

#include "collectives/task.h"
#include "link/link.h"

namespace shoal {

struct Route {
  Link* link = nullptr;
  Channel* out = nullptr;
  Channel* in = nullptr;
};

class Router {
 public:
  virtual Route route(int rank, int channel_kind) = 0;

 protected:
  ~Router() = default;
};

// A transfer that is cancelled when it goes out of scope.
struct Message : Transfer, Listed<Message> {
  ~Message() {
    if (status == Status::pending) link->cancel(*this);
  }
  // Both sides of a collective know every size, so any other is a fault.
  bool ok() const { return status == Status::idle || (status == Status::done && size == capacity); }
  bool has_failed() const { return status != Status::pending && !ok(); }

  Link* link = nullptr;
  int rank = -1;
};

class Context {
 public:
  Context(Router& router, int channel_kind) : router_(router), channel_kind_(channel_kind) {}

  // `memory` is Bytes or a list of them.
  void send(Message& message, int rank, auto memory) {
    message.use(memory);
    const Route route = enlist(message, rank);
    route.link->send(*route.out, message);
    bytes_sent += message.capacity;
  }
  void receive(Message& message, int rank, auto memory) {
    message.use(memory);
    const Route route = enlist(message, rank);
    route.link->receive(*route.in, message);
  }
  void receive_loan(Message& message, int rank, size_t size) {
    message.use_loan(size);
    const Route route = enlist(message, rank);
    route.link->receive(*route.in, message);
  }

  // Builds a message in the link's memory, if that has room now. Between the two, use the link for nothing
  // else.
  Slot borrow(int rank, size_t size) {
    const Route route = router_.route(rank, channel_kind_);
    return route.link->borrow(*route.out, size);
  }
  void commit(int rank, size_t size) {
    const Route route = router_.route(rank, channel_kind_);
    route.link->commit(*route.out, size);
    bytes_sent += size;
  }

  struct Pause {
    bool await_ready() const { return message && message->ok(); }
    void await_suspend(std::coroutine_handle<> resume) const {
      context.awaited_ = message;
      context.pending_ = pending;
      context.resume_ = resume;
    }
    void await_resume() const {}

    Context& context;
    const Message* message;
    std::optional<size_t> pending = std::nullopt;
  };
  // Ready at once for a message that was never posted.
  Pause wait(const Message& message) { return {*this, &message}; }
  // Lets the links and the other groups have a turn.
  Pause yield() { return {*this, nullptr}; }
  // The same after a turn that has `moved` something; else it waits until any message has ended.
  Pause pause(bool moved) { return {*this, nullptr, moved ? std::nullopt : std::optional(count_pending())}; }

  void start(Task task) {
    task_ = std::move(task);
    resume_ = task_.handle();
    awaited_ = nullptr;
    pending_.reset();
  }
  void stop() { start({}); }
  bool done() const { return task_.done(); }

  // Runs the task as far as it can go, and says whether it moved.
  bool advance() {
    if (done() || (awaited_ && !awaited_->ok()) || (pending_ && *pending_ == count_pending())) return false;
    ++resumptions_;
    resume_.resume();
    if (done()) task_.await_resume();
    return true;
  }

  const Message* fault() const {
    if (done()) return nullptr;
    if (!pending_) return awaited_ && awaited_->has_failed() ? awaited_ : nullptr;
    for (const Message& message : messages_) {
      if (message.has_failed()) return &message;
    }
    return nullptr;
  }
  const List<Message, Message>& messages() const { return messages_; }

  // Changes whenever the task gets anywhere.
  uint64_t progress() const {
    uint64_t total = resumptions_ << 40;
    for (const Message& message : messages_) total += message.size;
    return total;
  }

  uint64_t bytes_sent = 0;

 private:
  size_t count_pending() const {
    size_t count = 0;
    for (const Message& message : messages_) count += message.status == Status::pending;
    return count;
  }

  Route enlist(Message& message, int rank) {
    const Route route = router_.route(rank, channel_kind_);
    message.link = route.link;
    message.rank = rank;
    messages_.push(message);
    return route;
  }

  Router& router_;
  const int channel_kind_;
  List<Message, Message> messages_;
  Task task_;
  std::coroutine_handle<> resume_;
  const Message* awaited_ = nullptr;
  std::optional<size_t> pending_;  // how many messages were, when the task began to wait for any
  uint64_t resumptions_ = 0;
};

}  // namespace shoal
