// The progress loop: it polls a set of links, lets its owner act on what arrived, and sends what the owner
// posted. The collectives' engine, each transfer worker and the NCCL plugin own one each.
//
// One lock guards the links and the owner's state, and whichever thread holds it does the work:
// - A caller that waits in drive() is the *driver*. It polls the links itself, spins briefly, and then sleeps
//   on them. Further callers of drive() are *followers*, which wait on a condition variable.
// - Without a driver, the loop's background thread does the same. When it runs out of work, it either
//   *sleeps* until a link has something, or *naps* for a fixed time and ignores the links. It naps while
//   callers keep coming, because each message would otherwise wake it on a core that a rank needs.
//
// To *rest* is to sleep or nap. No wake-up is lost, because a thread publishes its decision to rest under the
// lock, and every caller checks it before it unlocks. A doorbell stays rung until the woken thread clears it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <thread>

#include "base/clock.h"
#include "base/descriptor.h"
#include "link/link.h"
#include "progress/fair_mutex.h"

namespace shoal {

class ProgressLoop {
 public:
  static constexpr Duration kLongNap = 20ms;

  // A `running` loop has a thread that will poll and advance again before it rests.
  enum class State : uint8_t { running, napping, asleep };

  // The work and the policy of one loop. The loop holds its lock while it calls these, except where stated.
  class Owner {
   public:
    virtual void on_event(Link& link, Event& event) = 0;
    // The link, or the handling of one of its events, has thrown. The loop goes on.
    virtual void on_link_error(Link& link, const std::exception& error) = 0;
    // Moves the owner's requests forward, and returns whether any moved.
    virtual bool advance() { return false; }
    virtual void after_flush() {}
    // The loop calls this before it rests, and every few rounds of work.
    virtual void check_timeouts(Time) {}

    // Flushes the messages of a caller that unlocks, and returns whether to wake the background thread.
    virtual bool before_unlock(State state) = 0;
    // While no messages are expected, the loop does not spin, and only urgent messages end its sleep.
    virtual bool expects_messages() const { return true; }
    // Whether callers are polling by themselves, outside drive(). The loop also asks this without its lock.
    virtual bool callers_are_polling() const { return false; }
    // Whether to nap instead of sleeping. `had_callers` says whether any came since the last rest.
    virtual bool should_nap(bool had_callers) = 0;
    // The loop asks this before every rest of its background thread.
    virtual Duration nap_length() = 0;
    virtual Duration max_sleep() { return 24h; }

   protected:
    ~Owner() = default;
  };

  struct Options {
    const char* thread_name;
    const char* owner_name;  // for error messages, such as "group"
    // How long an idle thread polls before it rests.
    Duration background_spin{}, driver_spin{};
    bool oversubscribed = false;
    // Any thread may ring this at any time, to make the background thread run a round.
    std::shared_ptr<Doorbell> doorbell = std::make_shared<Doorbell>();
  };

  // Locks the links and the owner's state. Its destructor makes sure that some thread continues the work that
  // the caller has posted. Its constructor throws in a forked child, where the lock may be held for ever.
  class Lock {
   public:
    explicit Lock(ProgressLoop& loop) : loop_(loop), guard_(loop.checked_mutex()) {}
    ~Lock() noexcept(false) { loop_.hand_off(); }

   private:
    ProgressLoop& loop_;
    std::lock_guard<FairMutex> guard_;
  };

  // The background thread starts at once, so the loop must be the last member of its owner.
  ProgressLoop(Owner& owner, std::vector<Link*> links, Options options);
  ~ProgressLoop() { stop(); }

  // ---- Calls that need no Lock

  auto with_lock(auto work) {
    Lock lock(*this);
    return work();
  }
  // As with_lock(), for work that posts nothing to the links.
  auto inspect(auto work) {
    std::lock_guard lock(checked_mutex());
    return work();
  }
  void end_nap();
  // For when ranks outnumber cores: an idle thread then yields a few times instead of spinning.
  void set_oversubscribed() { oversubscribed_ = true; }
  // Ends the background thread, and gives messages that have not left yet up to `linger` to do so.
  void stop(Duration linger = {});
  // A forked child has neither the thread nor the descriptors, so it must leak the loop and its owner.
  bool is_inherited() const { return fork_guard_.is_inherited(); }

  // ---- Calls under a Lock. poll(), flush() and step() return whether anything moved.

  bool poll();
  bool flush();
  bool step();
  // Works until `done` is set, which must happen under the lock. It gives up after `timeout` or at a signal.
  bool drive(const std::atomic<bool>& done, Duration timeout);
  // Tells the links to wake a sleeper. It returns false if one of them has work already.
  bool arm_links();
  bool has_unsent() const;

 private:
  FairMutex& checked_mutex() {
    fork_guard_.check(options_.owner_name);
    return mutex_;
  }
  void hand_off();
  void guarded(Link& link, auto work);
  void disarm_links();
  bool sleep(Doorbell& doorbell, Duration limit);
  void run_in_background();
  void work_until_idle();
  void nap(Duration length);

  Owner& owner_;
  const std::vector<Link*> links_;
  const Options options_;
  const ForkGuard fork_guard_;
  std::atomic<bool> oversubscribed_;

  FairMutex mutex_;
  std::vector<Event> events_;
  bool links_armed_ = false;

  std::atomic<bool> has_driver_ = false;  // written under the lock
  bool driver_asleep_ = false;
  const void* slept_for_ = nullptr;  // the flag that the last driver slept for in vain
  Doorbell driver_doorbell_;
  std::vector<const std::atomic<bool>*> followers_;  // the flag that each waits for
  std::condition_variable_any followers_wake_;

  std::atomic<State> state_ = State::running;  // of the background thread; written under the lock
  bool had_callers_ = false, is_stopping_ = false;
  std::thread thread_;
};

}  // namespace shoal
