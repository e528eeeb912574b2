#include "p2p/agent.h"

#include <unistd.h>

namespace shoal::p2p {
namespace {

using namespace std::chrono_literals;

constexpr Duration kCallerSpin = 200us;
constexpr Duration kTightLoop = 20us, kRest = 200us;
constexpr Duration kLastWords = 200ms;

Error closed() { return Error(Fault::aborted, "the agent is closed"); }

}  // namespace

Agent::Agent(std::string name, std::vector<Links> lanes, bool crowded)
    : name_(std::move(name)), crowded_(crowded), lane_count_(lanes.size()) {
  for (Links& links : lanes) {
    lanes_.push_back(std::make_unique<Lane>(commons_, lanes_.size(), std::move(links),
                                            lanes_.empty() ? nullptr : lanes_[0].get(), crowded));
  }
}

template <class Work>
bool Agent::if_open(Work work) {
  // First without the lock, so that callers cannot keep close() from getting it.
  if (is_closed_) return false;
  std::shared_lock lock(mutex_);
  if (is_closed_) return false;
  work();
  return true;
}

template <class Work>
void Agent::while_open(Work work) {
  if (!if_open(work)) throw closed();
}

template <class Condition>
bool Agent::await(Duration patience, bool spins, Condition condition) {
  if (condition()) return true;
  if_open([&] {
    Lane& lane = *lanes_[0];
    for (const Time start = Clock::now(); spins && lane.help() && !condition();) {
      const Duration spent = Clock::now() - start;
      spins = spent < std::min(patience, kCallerSpin);
      // The peer may be waiting for this very core.
      if (crowded_ || spent > kCallerSpin / 8) sched_yield();
    }
    if (!condition()) lane.hand_over();
  });
  return condition() || commons_.news.wait(patience, condition);
}

// A caller that polls in a tight loop would take a core from the lanes, so it rests while they are hard at
// work.
template <class Condition>
bool Agent::poll(std::atomic<Time>& last_poll, Condition condition) {
  bool is_loaded = false;
  if (condition() || !if_open([&] { is_loaded = !lanes_[0]->help(); }) || !is_loaded) return condition();
  if (Clock::now() - last_poll.load() < kTightLoop) commons_.news.wait(kRest, condition);
  last_poll = Clock::now();
  return condition();
}

void Agent::check_open() const {
  if (is_closed_) throw closed();
}

CrossMemory Agent::cross_memory() const { return {getpid(), reinterpret_cast<uintptr_t>(&mark_), mark_}; }

// ---- Memory and peers

std::shared_ptr<Region> Agent::register_memory(std::string name, uint64_t address, uint64_t size, int device,
                                               Writers writers) {
  const std::shared_ptr<Region> region(
      new Region{id, nullptr, std::move(name), random_secret()[0], address, size, device, writers});
  while_open([&] {
    if (Link* link = lanes_[0]->one_sided_link(); link && device == kHost && size > 0) {
      lanes_[0]->visit([&] {
        region->registration =
            (registrations_[region->key] = link->register_memory({region->at(0), size}, writers)).get();
      });
    }
    commons_.registry.add(region);
  });
  return region;
}

void Agent::withdraw(const Regions& regions) {
  for (const std::shared_ptr<Region>& region : regions) commons_.registry.withdraw(*region);
  if_open([&] { std::ranges::for_each(lanes_, &Lane::recall); });
}

bool Agent::release(Region& region, Duration patience) {
  if (!await(patience, true, [&] { return region.pins == 0; })) return false;
  // Closing drops all leases, also those that are not given back.
  check_open();
  if (region.registration) if_open([&] { lanes_[0]->visit([&] { registrations_.erase(region.key); }); });
  return true;
}

void Agent::add_peer(const std::shared_ptr<Remote>& remote) {
  while_open([&] {
    if (remote->lanes.empty() || !lanes_[0]->link_named(remote->link))
      throw Error(Fault::usage, "no link leads to " + remote->label);
    lanes_[0]->connect(remote);
  });
}

void Agent::remove_peer(Remote& remote) {
  remote.is_removed = true;
  if_open([&] {
    for (const std::unique_ptr<Lane>& lane : lanes_) lane->cancel(&remote, removed(remote));
  });
}

// ---- Jobs

std::shared_ptr<Job> Agent::make_job(bool is_write, const Blocks& local, const Blocks& remote) {
  check_open();
  return std::make_shared<Job>(commons_.news, id, is_write, local, remote, lane_count_);
}

std::shared_ptr<Job> Agent::make_job(std::shared_ptr<Remote> remote) {
  return std::make_shared<Job>(commons_.news, std::move(remote));
}

void Agent::set_notification(Job& job, std::string_view message) const {
  if (message.size() > kLargestNotification) throw Error(Fault::usage, "a notification is limited to 64 MiB");
  if (!job.remote) throw Error(Fault::usage, "a transfer of no blocks has no peer to notify; use notify()");
  job.notification.emplace(name_).append(1, '\0').append(message);
}

void Agent::start(const std::shared_ptr<Job>& job) {
  if (job->remote && job->remote->is_removed) throw Error(Fault::usage, removed(*job->remote).what());
  while_open([&] {
    if (job->chunks() == 0) {
      job->settle(0);
      return job->notification ? lanes_[0]->run({job, true}) : job->end();
    }
    if (job->is_short()) return lanes_[0]->run({job, false});
    for (size_t index = 0; index < std::min(job->chunks(), lanes_.size()); ++index)
      lanes_[index]->post({job, false});
  });
}

void Agent::cancel(Job& job) {
  if (job.has_ended()) return;
  job.cancel(Error(Fault::aborted, "the transfer was cancelled"));
  if (!job.has_ended()) if_open([&] { std::ranges::for_each(lanes_, &Lane::drop_cancelled); });
}

bool Agent::wait(Job& job, Duration patience) {
  const auto has_ended = [&] { return job.has_ended(); };
  return patience > 0s ? await(patience, job.is_short(), has_ended) : poll(job.last_poll, has_ended);
}

void Agent::hand_over() {
  if_open([&] { lanes_[0]->hand_over(); });
}

std::vector<std::string> Agent::notifications(Duration patience) {
  const auto has_news = [&] { return !commons_.tray.is_empty() || is_closed_; };
  patience > 0s ? await(patience, true, has_news) : poll(last_poll_, has_news);
  if (!commons_.tray.is_empty()) return commons_.tray.collect();
  check_open();
  return {};
}

// ---- Closing

bool Agent::drain(Duration patience) {
  // Twice in a row, since a job passes from lane to lane for its notification.
  const auto is_drained = [&] { return std::ranges::all_of(lanes_, &Lane::is_drained); };
  for (const Time end = Clock::now() + patience; !(is_drained() && is_drained());) {
    if (Clock::now() > end) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

bool Agent::close(Duration patience) {
  std::lock_guard once(closing_);
  if (is_closed_.exchange(true)) return true;
  std::lock_guard lock(mutex_);
  commons_.registry.withdraw_all();
  std::ranges::for_each(lanes_, &Lane::recall);
  if (!drain(patience)) {
    for (const std::unique_ptr<Lane>& lane : lanes_) lane->cancel(nullptr, closed());
    drain(kLastWords);
  }
  mark_ = 0;
  std::ranges::for_each(lanes_, &Lane::stop);
  const bool is_safe = std::ranges::none_of(lanes_, &Lane::lends_on_this_host);
  for (const std::unique_ptr<Lane>& lane : lanes_) lane->abandon(closed());
  registrations_.clear();
  lanes_.clear();
  commons_.stager.close();
  commons_.news.announce();
  return is_safe;
}

}  // namespace shoal::p2p
