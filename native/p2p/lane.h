// One of an agent's threads, with links of its own, so that lanes share a long job without sharing a lock.
//
// The thread sleeps until a link has news. Callers do short work themselves, on `visits`. While those keep
// coming the thread naps and does not listen, since each reply would otherwise wake it for nothing.
#pragma once

#include <functional>
#include <thread>

#include "base/fair_mutex.h"
#include "p2p/contact.h"

namespace shoal::p2p {

class Lane {
 public:
  // Notifications all leave through the `first` lane, to stay in order; null if this is it.
  Lane(Commons& commons, size_t index, std::vector<std::unique_ptr<Link>> links, Lane* first, bool crowded);
  ~Lane() { stop(); }

  // Any thread may call these.
  void post(Client::Errand errand);  // leaves it to the lane's thread
  void run(Client::Errand errand);   // starts it at once
  bool help();                       // one round of work; false if the lane's thread is hard at it
  void hand_over();                  // the caller stops helping
  void connect(const std::shared_ptr<Remote>& remote);
  void cancel(const Remote* remote, const Error& error);
  void drop_cancelled();
  void recall();
  // Whether no job, order or lease is left, and all that it has said has left the process.
  bool is_drained();
  void stop();
  // After stop(): drops all peers, and fails the jobs that are left.
  void abandon(const Error& error);
  bool lends_on_this_host() const;

  template <class Work>
  void visit(Work work) {
    std::lock_guard lock(mutex_);
    work();
    leave();
  }
  Link* link_named(std::string_view name) const;
  Link* one_sided_link() const;

 private:
  enum class State : uint8_t { working, napping, asleep };

  Contact& contact_of(Link& link, std::shared_ptr<Peer> peer);
  Contact& contact_of(const std::shared_ptr<Remote>& remote);
  void add(Client::Errand errand);
  bool take_posts();
  bool poll();
  bool work();
  void leave();
  bool arm();
  Time deadline() const;
  bool is_visited() const;
  void serve();
  void nap();
  void sleep();

  Desk desk_;
  const size_t index_;
  const std::vector<std::unique_ptr<Link>> links_;
  Lane* const first_;
  const bool crowded_;

  std::mutex posts_mutex_;
  std::vector<Client::Errand> posts_;
  std::atomic<bool> has_posts_ = false, is_loaded_ = false;
  std::atomic<Time> last_visit_{};
  std::atomic<State> state_ = State::working;

  FairMutex mutex_;
  std::unordered_map<Peer*, Contact> contacts_;
  std::vector<Event> events_;
  Time wakes_at_;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace shoal::p2p
