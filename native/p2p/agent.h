// One-sided transfers between processes that share no group. Any thread may call any method.
#pragma once

#include <shared_mutex>

#include "p2p/lane.h"

namespace shoal::p2p {

class Agent {
 public:
  using Links = std::vector<std::unique_ptr<Link>>;

  // Each lane has the same kinds of link, which are listening. With a one-sided link there is only one lane.
  Agent(std::string name, std::vector<Links> lanes, bool crowded);
  ~Agent() { close({}); }

  std::shared_ptr<Region> register_memory(std::string name, uint64_t address, uint64_t size, int device,
                                          Writers writers);
  // No copy starts after withdraw(). Once release() is true, none is left.
  void withdraw(const Regions& regions);
  bool release(Region& region, Duration patience);

  void add_peer(const std::shared_ptr<Remote>& remote);
  void remove_peer(Remote& remote);

  std::shared_ptr<Job> make_job(bool is_write, const Blocks& local, const Blocks& remote);
  std::shared_ptr<Job> make_job(std::shared_ptr<Remote> remote);
  void set_notification(Job& job, std::string_view message) const;
  void start(const std::shared_ptr<Job>& job);
  void cancel(Job& job);
  bool wait(Job& job, Duration patience);
  // The caller will not wait or poll, so the agent's threads must listen.
  void hand_over();
  // Each is the sender's name, a zero byte, and the message.
  std::vector<std::string> notifications(Duration patience);

  // Withdraws all regions, gives copies `patience` to end, and ends them and all threads. False if a peer on
  // this host has not given its lease back: it is stopped, and may finish a copy when it goes on.
  bool close(Duration patience);

  void check_open() const;
  Stager& stager() { return commons_.stager; }
  // What a peer on this host needs to copy by itself.
  CrossMemory cross_memory() const;

  const uint64_t id = random_secret()[0];

 private:
  template <class Work>
  bool if_open(Work work);
  template <class Work>
  void while_open(Work work);
  template <class Condition>
  bool await(Duration patience, bool spins, Condition condition);
  template <class Condition>
  bool poll(std::atomic<Time>& last_poll, Condition condition);
  bool drain(Duration patience);

  const std::string name_;
  const bool crowded_;
  const size_t lane_count_;
  std::atomic<uint64_t> mark_ = random_secret()[0] | 1;
  Commons commons_;
  std::atomic<Time> last_poll_{};  // for notifications
  std::mutex closing_;
  std::atomic<bool> is_closed_ = false;
  std::shared_mutex mutex_;  // held alone only to end the lanes
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::unordered_map<uint64_t, std::unique_ptr<Registration>> registrations_;  // under the first lane's lock
};

}  // namespace shoal::p2p
