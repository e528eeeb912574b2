#include "progress/loop.h"

#include <poll.h>

#include "base/thread.h"
#include "progress/spinner.h"

namespace shoal {
namespace {

// Reading the clock in every round would slow down short calls.
constexpr unsigned kRoundsPerClockCheck = 64;

int poll_for(std::span<pollfd> descriptors, Duration limit) {
  const timespec timeout = as_timespec(limit);
  return ppoll(descriptors.data(), descriptors.size(), &timeout, nullptr);
}

}  // namespace

ProgressLoop::ProgressLoop(Owner& owner, std::vector<Link*> links, Options options)
    : owner_(owner), links_(std::move(links)), options_(options), oversubscribed_(options.oversubscribed) {
  thread_ = start_thread(options.thread_name, [this] { run_in_background(); });
}

void ProgressLoop::stop(Duration linger) {
  if (is_inherited() || !thread_.joinable()) return;
  inspect([&] { is_stopping_ = true; });
  options_.doorbell->ring();
  thread_.join();
  std::lock_guard lock(mutex_);
  for (const Time end = Clock::now() + linger; has_unsent() && Clock::now() < end;) {
    if (!step() && arm_links()) sleep(*options_.doorbell, 10ms);
  }
}

// ---- One round of work

void ProgressLoop::guarded(Link& link, auto work) {
  try {
    work();
  } catch (const std::exception& error) {
    owner_.on_link_error(link, error);
  }
}

bool ProgressLoop::poll() {
  if (links_armed_) disarm_links();
  bool moved = false;
  for (Link* link : links_) {
    if (!link->is_in_use) continue;
    guarded(*link, [&] { moved |= link->poll(events_); });
    for (Event& event : events_) guarded(*link, [&] { owner_.on_event(*link, event); });
    events_.clear();
  }
  return moved;
}

bool ProgressLoop::flush() {
  bool moved = false;
  for (Link* link : links_) {
    if (link->is_in_use) guarded(*link, [&] { moved |= link->flush(); });
  }
  owner_.after_flush();
  if (std::ranges::any_of(followers_, [](auto* done) { return done->load(); })) followers_wake_.notify_all();
  return moved;
}

bool ProgressLoop::step() {
  bool moved = poll();
  moved |= owner_.advance();
  return flush() || moved;
}

bool ProgressLoop::has_unsent() const {
  return std::ranges::any_of(links_, [](Link* link) { return link->is_in_use && link->busy(); });
}

// ---- Sleeping

bool ProgressLoop::arm_links() {
  links_armed_ = true;
  const bool expecting = owner_.expects_messages();
  return std::ranges::all_of(links_, [&](Link* link) { return link->prepare_sleep(expecting); });
}

void ProgressLoop::disarm_links() {
  links_armed_ = false;
  for (Link* link : links_) link->end_sleep();
}

// Unlocks until an armed link or the doorbell is readable. It returns false if a signal interrupted it.
bool ProgressLoop::sleep(Doorbell& doorbell, Duration limit) {
  const Array<pollfd> descriptors(links_.size() + 1);
  descriptors[0] = {doorbell.number(), POLLIN, 0};
  for (size_t index = 0; index < links_.size(); ++index) {
    descriptors[index + 1] = {links_[index]->descriptor(), POLLIN, 0};
  }
  mutex_.unlock();
  const int ready = poll_for(descriptors.span(), limit);
  if (descriptors[0].revents) doorbell.clear();
  mutex_.lock();
  return ready >= 0;
}

// ---- Callers

bool ProgressLoop::drive(const std::atomic<bool>& done, Duration timeout) {
  std::optional<Time> deadline;  // It is set late, so that a short call reads no clock.
  const auto time_left = [&] {
    const Time now = Clock::now();
    owner_.check_timeouts(now);
    if (!deadline) deadline = now + timeout;
    return *deadline - now;
  };
  while (has_driver_ && !done) {
    const Duration left = time_left();
    hand_off();
    if (left <= 0s || done) return done;
    followers_.push_back(&done);
    followers_wake_.wait_for(mutex_, left);
    followers_.erase(std::ranges::find(followers_, &done));
  }
  if (done) return true;

  has_driver_.store(true, std::memory_order_relaxed);
  Spinner spinner(timeout > 0s ? options_.driver_spin : 0s, oversubscribed_);
  // A caller waits in slices, to check for signals. Spinning anew for each would keep an idle rank busy.
  if (std::exchange(slept_for_, nullptr) == &done) spinner.stop();
  for (unsigned rounds = 1; !done; ++rounds) {
    if (step()) {
      spinner.reset();
      if (rounds % kRoundsPerClockCheck == 0 && time_left() <= 0s) break;
    } else if (!done && !spinner.keep_polling()) {
      const Duration left = time_left();
      if (left <= 0s || done) break;
      driver_asleep_ = true;
      const bool was_interrupted =
          arm_links() && !sleep(driver_doorbell_, std::min(left, owner_.max_sleep()));
      driver_asleep_ = false;
      disarm_links();
      if (was_interrupted) break;
    }
    mutex_.yield_to_waiters();
  }
  if (!done && spinner.has_stopped()) slept_for_ = &done;
  has_driver_.store(false, std::memory_order_relaxed);
  if (!followers_.empty()) followers_wake_.notify_all();  // One of them becomes the driver.
  return done;
}

void ProgressLoop::hand_off() {
  had_callers_ = true;
  const State state = has_driver_ ? State::running : state_.load();
  if (owner_.before_unlock(state) && state != State::running) {
    state_ = State::running;
    options_.doorbell->ring();
  }
  if (std::exchange(driver_asleep_, false)) driver_doorbell_.ring();
}

void ProgressLoop::end_nap() {
  if (state_ == State::napping) options_.doorbell->ring();
}

// ---- The background thread

void ProgressLoop::run_in_background() {
  std::lock_guard lock(mutex_);
  for (work_until_idle(); !is_stopping_; work_until_idle()) {
    const bool should_nap = owner_.should_nap(std::exchange(had_callers_, false));
    const Duration nap_length = owner_.nap_length();
    if (has_driver_ || should_nap) {
      nap(nap_length);
    } else if (arm_links()) {
      state_ = State::asleep;
      sleep(*options_.doorbell, owner_.max_sleep());
    } else {
      mutex_.yield_to_waiters();
    }
    state_ = State::running;
  }
}

void ProgressLoop::work_until_idle() {
  if (has_driver_) return;  // The driver may be asleep, so the links must stay armed.
  disarm_links();           // After a nap too, because this makes the links check their sockets.
  Spinner spinner(options_.background_spin, oversubscribed_);
  for (unsigned rounds = 1; !has_driver_ && !is_stopping_; ++rounds) {
    if (step()) {
      spinner.reset();
      if (rounds % kRoundsPerClockCheck == 0) owner_.check_timeouts(Clock::now());
    } else if (!owner_.expects_messages() || owner_.callers_are_polling() || !spinner.keep_polling()) {
      return owner_.check_timeouts(Clock::now());
    }
    mutex_.yield_to_waiters();
  }
}

void ProgressLoop::nap(Duration length) {
  state_ = State::napping;
  mutex_.unlock();
  // Taking the lock would interrupt a polling caller for nothing, so the nap repeats while a caller polls.
  // Short naps stop repeating after kLongNap, because the owner may want long naps by then.
  Duration left = length < kLongNap ? kLongNap : Duration::max();
  pollfd doorbell{options_.doorbell->number(), POLLIN, 0};
  while (poll_for({&doorbell, 1}, length) == 0 && (has_driver_ || owner_.callers_are_polling()) &&
         left > 0s) {
    left -= length;
  }
  if (doorbell.revents) options_.doorbell->clear();
  mutex_.lock();
}

}  // namespace shoal
