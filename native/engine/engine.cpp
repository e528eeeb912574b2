#include "engine/engine.h"

#include "base/spinner.h"
#include "base/thread.h"
#include "base/timer.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeoutCheckInterval = 50ms;
constexpr Duration kLastWords = 1s;
constexpr Duration kDriverSpin = 500us;
// The background thread competes with the job's own computing.
constexpr Duration kBackgroundSpin = 50us;
// Bounds the delay of asynchronous work that nobody waits for.
constexpr Duration kShortNap = 1ms;
constexpr Duration kLongNap = 20ms;
// A driver may take a wake-up call and leave before it has read all that came with it.
constexpr Duration kIdleSleep = 500ms;

}  // namespace

Engine::Engine(std::vector<Link*> links) : links_(std::move(links)) {
  thread_ = start_thread("shoal-progress", [this] { run_in_background(); });
}

std::shared_ptr<Group> Engine::create_group(uint64_t id, std::string name, int rank,
                                            std::vector<Member> members, Duration timeout) {
  auto group = std::make_shared<Group>(ledger_, id, std::move(name), rank, std::move(members), timeout);
  Visit visit(*this);
  groups_.add(group);
  return group;
}

void Engine::close(Group& group) {
  Visit visit(*this);
  groups_.close(group);
}

bool Engine::wait(const Request& request, Duration patience) {
  if (request.done()) return true;
  Visit visit(*this);
  return drive(request, patience);
}

void Engine::watch(Request& request, std::shared_ptr<CompletionQueue> queue, uint64_t token) {
  Visit visit(*this);
  if (request.done()) return queue->push(token);
  request.watcher = std::move(queue);
  request.token = token;
  ++ledger_.watched;
}

void Engine::stop() {
  if (!thread_.joinable()) return;
  visit([&] {
    groups_.close_all();
    stopping_ = true;
  });
  background_bell_.ring();
  thread_.join();
  std::lock_guard lock(mutex_);
  for (const Time end = Clock::now() + kLastWords; busy() && Clock::now() < end;) {
    if (!step()) sleep(background_bell_, 10ms);
  }
}

// ---- One round of work

bool Engine::step() {
  bool moved = false;
  for (Link* link : links_) {
    try {
      moved |= link->poll(events_);
      for (Event& event : events_) groups_.deliver(*link, event);
    } catch (const std::exception& problem) {
      groups_.fail_all(
          Error(Fault::system, "a rank's " + std::string(link->name()) + " link failed: " + problem.what()));
    }
    events_.clear();
  }
  for (auto next = groups_.active.begin(); next != groups_.active.end();) {
    Group& group = *next;
    ++next;
    moved |= group.advance();
    if (group.idle()) group.unlist();
  }
  moved |= flush();
  wake_followers();
  return moved;
}

bool Engine::flush() {
  bool moved = false;
  for (Link* link : links_) moved |= link->flush();
  return moved;
}

bool Engine::busy() const { return !groups_.active.empty() || std::ranges::any_of(links_, &Link::busy); }

void Engine::check_timeouts(Time now) {
  if (now < next_timeout_check_) return;
  next_timeout_check_ = now + kTimeoutCheckInterval / 2;
  for (Group& group : groups_.active) group.check_timeouts(now);
  flush();
  wake_followers();
}

void Engine::wake_followers() {
  if (followers_ > 0 && std::exchange(finished_when_told_, ledger_.finished) != ledger_.finished) {
    news_.notify_all();
  }
}

// Lets go of the lock until a link or `bell` has news. False if a signal came.
bool Engine::sleep(Bell& bell, Duration most) {
  const bool expecting = !groups_.active.empty();
  links_armed_ = true;
  int ready = 0;
  if (std::ranges::all_of(links_, [&](Link* link) { return link->prepare_sleep(expecting); })) {
    Array<pollfd> descriptors(links_.size() + 1);
    descriptors[0] = {bell.number(), POLLIN, 0};
    for (size_t index = 0; index < links_.size(); ++index) {
      descriptors[index + 1] = {links_[index]->descriptor(), POLLIN, 0};
    }
    mutex_.unlock();
    ready = poll_for(descriptors.span(), most);
    if (descriptors[0].revents) bell.clear();
    mutex_.lock();
  }
  return ready >= 0;
}

void Engine::end_sleep() {
  links_armed_ = false;
  for (Link* link : links_) link->end_sleep();
}

// ---- Callers

bool Engine::drive(const Request& request, Duration patience) {
  std::optional<Time> deadline;
  auto time_left = [&] {
    const Time now = Clock::now();
    check_timeouts(now);
    if (!deadline) deadline = now + patience;
    return *deadline - now;
  };
  while (has_driver_ && !request.done()) {
    const Duration left = time_left();
    if (left <= 0s || request.done()) return request.done();
    leave();
    ++followers_;
    news_.wait_for(mutex_, left);
    --followers_;
  }
  if (request.done()) return true;

  has_driver_.store(true, std::memory_order_relaxed);
  if (links_armed_) end_sleep();
  Spinner spinner(kDriverSpin, crowded_);
  for (unsigned rounds = 1; !request.done(); ++rounds) {
    if (step()) {
      spinner.reset();
      if (rounds % 64 == 0 && time_left() <= 0s) break;
    } else if (!request.done() && (patience <= 0s || !spinner.keep_polling())) {
      const Duration left = time_left();
      if (left <= 0s || request.done()) break;
      driver_asleep_ = true;
      const bool undisturbed = sleep(driver_bell_, std::min(left, kTimeoutCheckInterval));
      driver_asleep_ = false;
      end_sleep();
      if (!undisturbed) break;
    }
    mutex_.let_others_in();
  }
  has_driver_.store(false, std::memory_order_relaxed);
  if (followers_ > 0) news_.notify_all();
  return request.done();
}

// Makes sure that somebody goes on with what a visit has left behind.
void Engine::leave() {
  ++visits_;
  flush();
  wake_followers();
  if (has_driver_.load(std::memory_order_relaxed)) {
    if (std::exchange(driver_asleep_, false)) driver_bell_.ring();
    return;
  }
  if (background_ == Background::working || !busy()) return;
  if (background_ == Background::short_nap && ledger_.watched == 0) return;
  background_ = Background::working;
  background_bell_.ring();
}

// ---- The background thread

void Engine::run_in_background() {
  std::lock_guard lock(mutex_);
  uint64_t seen_visits = 0, seen_submissions = 0;
  while (!stopping_) {
    background_ = Background::working;
    work_in_background();
    if (stopping_) break;
    const bool visited = std::exchange(seen_visits, visits_) != visits_;
    const bool submitted = std::exchange(seen_submissions, submissions_) != submissions_;
    if (has_driver_ || (visited && !busy())) {
      nap(submitted ? Background::short_nap : Background::long_nap);
    } else {
      background_ = Background::asleep;
      sleep(background_bell_, groups_.active.empty() ? kIdleSleep : kTimeoutCheckInterval);
    }
  }
}

void Engine::work_in_background() {
  if (has_driver_) return;
  end_sleep();
  Spinner spinner(kBackgroundSpin, crowded_);
  for (unsigned rounds = 1; !has_driver_ && !stopping_; ++rounds) {
    if (step()) {
      spinner.reset();
      if (rounds % 64 == 0) check_timeouts(Clock::now());
    } else if (groups_.active.empty() || !spinner.keep_polling()) {
      return check_timeouts(Clock::now());
    }
    mutex_.let_others_in();
  }
}

void Engine::nap(Background kind) {
  background_ = kind;
  mutex_.unlock();
  pollfd bell{background_bell_.number(), POLLIN, 0};
  bool rung = poll_for({&bell, 1}, kind == Background::short_nap ? kShortNap : kLongNap) > 0;
  // Asking for the lock would interrupt a driver for nothing.
  for (int naps = 0; !rung && has_driver_.load(std::memory_order_relaxed); ++naps) {
    if (kind == Background::short_nap && naps == kLongNap / kShortNap) break;
    rung = poll_for({&bell, 1}, kind == Background::short_nap ? kShortNap : kLongNap) > 0;
  }
  if (rung) background_bell_.clear();
  mutex_.lock();
}

}  // namespace shoal
