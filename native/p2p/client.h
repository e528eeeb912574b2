// The side of a connection that runs jobs, with a bounded number of chunks in flight. Short jobs go first.
#pragma once

#include <list>

#include "p2p/direct_copy.h"
#include "p2p/payload.h"

namespace shoal::p2p {

constexpr const Remote* kAllRemotes = nullptr;

class Client {
 public:
  Client(WorkerState& worker, const Connection& connection)
      : worker_(worker), connection_(connection), leases_(connection) {}

  // A work item is either a job's chunks or its notification.
  struct WorkItem {
    std::shared_ptr<Job> job;
    bool is_notification = false;
  };

  void add(WorkItem item);
  // Throws if the message is malformed.
  void on_control(Header header, std::string_view message);
  // While `paused`, the client starts nothing new.
  bool advance(bool paused);
  // Cancels the jobs for `remote`, which may be kAllRemotes.
  void cancel(const Remote* remote, const Error& error);
  // Drops cancelled jobs from the queues, where they would stay for as long as the peer is stopped.
  void drop_cancelled();
  std::vector<WorkItem> take_waiting();

  bool is_idle() const { return short_jobs_.empty() && long_jobs_.empty() && requests_.empty(); }
  bool has_bulk_work() const { return !long_jobs_.empty() || long_bytes_ > 0; }
  Time deadline() const { return leases_.next_sweep(); }

 private:
  struct Request {
    enum class Phase : uint8_t { preparing, moving, ending } phase = Phase::preparing;
    std::shared_ptr<Job> job;
    const Chunk* chunk = nullptr;  // null for a notification
    uint64_t id = 0;
    bool carries_notification = false;
    std::optional<DirectCopy> direct;  // A chunk has either this or a payload.
    std::optional<Payload> payload;
  };

  bool start_next();
  void start(std::shared_ptr<Job> job, const Chunk* chunk);
  void prepare_payload(Request& request);
  void send_notification(Request& request);
  void send_request(Request& request);
  void give_up(Request& request);
  bool advance_direct(Request& request);
  bool advance_payload(Request& request);
  // Returns whether the request has ended.
  bool advance(Request& request, bool& moved);
  void finish(Request& request);

  WorkerState& worker_;
  const Connection& connection_;
  Leases leases_;
  std::deque<WorkItem> short_jobs_, long_jobs_;
  std::list<Request> requests_;
  size_t long_bytes_ = 0;  // of long jobs' chunks in flight
  size_t copied_ = 0;      // bytes copied directly in this advance()
};

}  // namespace shoal::p2p
