// The context in which one algorithm runs. It sends and receives the algorithm's messages, over one channel
// in each direction for each pair of ranks, and resumes the algorithm's coroutine when they complete.
//
// Algorithms handle no errors. If a message fails, the group reports it, and never resumes the coroutine.
#pragma once

#include "collectives/task.h"
#include "link/link.h"

namespace shoal {

// The link to one rank, and the channels to and from that rank.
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
  // Whether the message is unused or has moved in full. In a collective, both sides know its size.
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
    message.may_lend = true;
    const Route route = attach(message, rank);
    route.link->send(*route.out, message);
    bytes_sent += message.capacity;
  }
  void receive(Message& message, int rank, auto memory) {
    message.use(memory);
    const Route route = attach(message, rank);
    route.link->receive(*route.in, message);
  }
  // Receives without a copy: `message.loan` then points into the link's memory. Any later call to the link
  // may move the data, so read the pointer just before use, and reset the loan afterwards to free the room.
  void receive_loan(Message& message, int rank, size_t size) {
    message.use_loan(size);
    const Route route = attach(message, rank);
    route.link->receive(*route.in, message);
  }

  // borrow() returns room for a message in the link's own memory, if there is any now, and commit() sends
  // that message. Do not use the link between the two calls.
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
  // Waiting for a message that was never posted ends at once.
  Pause wait(const Message& message) { return {*this, &message}; }
  // Lets the links and the other groups have a turn.
  Pause yield() { return {*this, nullptr}; }
  // Yields if the caller has `moved` some data. Otherwise it waits until one of the messages ends.
  Pause yield_or_wait(bool moved) {
    return {*this, nullptr, moved ? std::nullopt : std::optional(count_pending())};
  }

  void start(Task task) {
    task_ = std::move(task);
    resume_ = task_.handle();
    awaited_ = nullptr;
    pending_.reset();
  }
  void stop() { start({}); }
  bool done() const { return task_.done(); }

  // Runs the task as far as it can go, and returns whether it ran.
  bool advance() {
    if (done() || (awaited_ && !awaited_->ok()) || (pending_ && *pending_ == count_pending())) return false;
    ++resumptions_;
    resume_.resume();
    if (done()) task_.await_resume();
    return true;
  }

  const Message* failed_message() const {
    if (done()) return nullptr;
    if (!pending_) return awaited_ && awaited_->has_failed() ? awaited_ : nullptr;
    for (const Message& message : messages_) {
      if (message.has_failed()) return &message;
    }
    return nullptr;
  }
  const List<Message>& messages() const { return messages_; }

  // A number that changes whenever the task makes progress. Timeouts watch it.
  uint64_t progress() const {
    uint64_t total = resumptions_ << 40;
    for (const Message& message : messages_) total += message.size;
    return total;
  }

  uint64_t bytes_sent = 0;
  size_t threads = 1;  // for long copies and reductions; the same on all ranks

 private:
  size_t count_pending() const {
    size_t count = 0;
    for (const Message& message : messages_) count += message.status == Status::pending;
    return count;
  }

  Route attach(Message& message, int rank) {
    const Route route = router_.route(rank, channel_kind_);
    message.link = route.link;
    message.rank = rank;
    messages_.push(message);
    return route;
  }

  Router& router_;
  const int channel_kind_;
  List<Message> messages_;
  Task task_;
  std::coroutine_handle<> resume_;
  const Message* awaited_ = nullptr;
  std::optional<size_t> pending_;  // the number of pending messages when yield_or_wait() began to wait
  uint64_t resumptions_ = 0;
};

}  // namespace shoal
