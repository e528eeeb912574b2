// Moves all of a process's groups forward, under one lock, on whichever thread is at hand.
//
// A caller that waits is the `driver`: it polls the links itself, spins briefly, and then sleeps on them.
// Other waiters follow it on a condition variable. With no driver, one background thread takes over. While
// callers keep coming, that thread only `naps` and does not listen to the links: else every message would
// wake it, on a core that a rank needs.
#pragma once

#include <thread>

#include "base/descriptor.h"
#include "base/fair_mutex.h"
#include "engine/directory.h"

namespace shoal {

class Engine {
 public:
  explicit Engine(std::vector<Link*> links);
  ~Engine() { stop(); }

  // Runs `work` with the links and groups to itself, and then sends what it posted.
  template <class Work>
  auto visit(Work work) {
    Visit visit(*this);
    return work();
  }

  std::shared_ptr<Group> create_group(uint64_t id, std::string name, int rank, std::vector<Member> members,
                                      Duration timeout);
  void close(Group& group);

  // Starts `request`, which then progresses by itself.
  template <class Kind>
  void submit(Group& group, std::shared_ptr<Kind> request) {
    Visit visit(*this);
    ++submissions_;
    start(group, std::move(request));
  }
  // Starts `request` and waits for it in one go.
  template <class Kind>
  bool run(Group& group, const std::shared_ptr<Kind>& request, Duration patience) {
    Visit visit(*this);
    start(group, request);
    return drive(*request, patience);
  }
  // False if `patience` ran out, or a signal came.
  bool wait(const Request& request, Duration patience);
  // Puts `token` into `queue` when `request` is done.
  void watch(Request& request, std::shared_ptr<CompletionQueue> queue, uint64_t token);

  // For when ranks outnumber cores, and a spinning rank would hold up the one it waits for.
  void stop_spinning() { crowded_ = true; }
  // Closes all groups, gives their last notes a moment to leave, and ends the background thread.
  void stop();

 private:
  class Visit {
   public:
    explicit Visit(Engine& engine) : engine_(engine), lock_(engine.mutex_) {}
    ~Visit() { engine_.leave(); }

   private:
    Engine& engine_;
    std::lock_guard<FairMutex> lock_;
  };
  enum class Background { working, short_nap, long_nap, asleep };

  template <class Kind>
  void start(Group& group, std::shared_ptr<Kind> request) {
    group.submit(std::move(request));
    if (!group.idle()) groups_.active.push(group);
  }

  bool drive(const Request& request, Duration patience);
  bool step();
  bool flush();
  bool busy() const;
  void check_timeouts(Time now);
  void wake_followers();
  bool sleep(Bell& bell, Duration most);
  void end_sleep();
  void leave();
  void run_in_background();
  void work_in_background();
  void nap(Background kind);

  FairMutex mutex_;
  const std::vector<Link*> links_;
  Ledger ledger_;
  Directory groups_;
  std::vector<Event> events_;
  std::atomic<bool> crowded_ = false;
  Time next_timeout_check_;
  bool links_armed_ = false;

  std::atomic<bool> has_driver_ = false;
  bool driver_asleep_ = false;
  Bell driver_bell_;
  int followers_ = 0;
  uint64_t finished_when_told_ = 0;
  std::condition_variable_any news_;

  uint64_t visits_ = 0, submissions_ = 0;
  Background background_ = Background::working;
  bool stopping_ = false;
  Bell background_bell_;
  std::thread thread_;
};

}  // namespace shoal
