// Carries jobs to one peer: a bounded number of chunks at a time, short jobs first.
#pragma once

#include <list>

#include "p2p/cargo.h"
#include "p2p/direct.h"

namespace shoal::p2p {

class Client {
 public:
  Client(Desk& desk, const Line& line) : desk_(desk), line_(line), leases_(line) {}

  // A job's chunks, or else its notification.
  struct Errand {
    std::shared_ptr<Job> job;
    bool is_notification;
  };

  void add(Errand errand);
  // Throws if the note is malformed.
  void on_note(Header header, std::string_view note);
  // While `paused`, it starts nothing.
  bool advance(bool paused);
  // Of a peer that is removed, or of all if it is null.
  void cancel(const Remote* remote, const Error& error);
  // Of those that wait for their turn, which never comes while the peer is stopped.
  void drop_cancelled();
  std::vector<Errand> take_waiting();

  bool is_idle() const { return short_.empty() && long_.empty() && requests_.empty(); }
  bool is_loaded() const { return !long_.empty() || long_bytes_ > 0; }
  Time deadline() const { return leases_.next_sweep(); }

 private:
  struct Request {
    enum class Phase : uint8_t { preparing, moving, ending } phase = Phase::preparing;
    std::shared_ptr<Job> job;
    const Chunk* chunk = nullptr;  // null for a notification
    uint64_t id = 0;
    bool has_rider = false;
    std::optional<Direct> direct;
    std::optional<Cargo> cargo;
  };

  bool start_next();
  void start(std::shared_ptr<Job> job, const Chunk* chunk);
  void send_notification(Request& request);
  void send_request(Request& request);
  void give_up(Request& request);
  bool advance_direct(Request& request);
  bool advance_cargo(Request& request);
  // Whether it has ended.
  bool advance(Request& request, bool& moved);
  void finish(Request& request);

  Desk& desk_;
  const Line& line_;
  Leases leases_;
  std::deque<Errand> short_, long_;
  std::list<Request> requests_;
  size_t long_bytes_ = 0;  // under way
  size_t copied_ = 0;      // in this advance()
};

}  // namespace shoal::p2p
