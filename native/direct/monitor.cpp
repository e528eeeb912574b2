#include "direct/monitor.h"

#include <cstdio>

#include "base/thread.h"
#include "engine/error_text.h"

namespace shoal::direct {
namespace {

constexpr auto kTick = 50ms;

}  // namespace

// One thread serves all monitors of the process, and ends with the last of them.
struct Monitor::Ticker {
  void add(Monitor& monitor) {
    std::lock_guard lock(mutex);
    monitors.insert(&monitor);
    if (!std::exchange(is_running, true)) start_thread("shoal-monitor", [this] { run(); }).detach();
  }

  void run() {
    for (bool goes_on = true; goes_on;) {
      std::this_thread::sleep_for(kTick);
      std::lock_guard lock(mutex);
      for (Monitor* monitor : monitors) {
        monitor->status_.clock += kTick.count();
        monitor->report();
      }
      goes_on = is_running = !monitors.empty();
    }
  }

  std::mutex mutex;
  std::set<Monitor*> monitors;
  bool is_running = false;
};

Monitor::Monitor(Engine& engine, Group& group, const device::Device& device, Describe describe)
    : engine_(engine),
      group_(group),
      describe_(std::move(describe)),
      page_(device::Memory::pinned(device, 4 * KiB)),
      status_(*new (page_.host) Status{}),
      reasons_(group.topology().local.size()) {
  engine.with_lock([&] { group.observe(this); });
  one_per_process<Ticker>().add(*this);
}

Monitor::~Monitor() {
  engine_.with_lock([&] { group_.observe(nullptr); });
  Ticker& ticker = one_per_process<Ticker>();
  std::lock_guard lock(ticker.mutex);
  ticker.monitors.erase(this);
}

void Monitor::on_gone(int rank, const std::string& reason) {
  const int member = group_.topology().local.index_of(rank);
  if (member < 0 || member >= 64 || is_gone(member)) return;
  reasons_[member] = reason;
  gone_mask_ |= uint64_t{1} << member;
  status_.gone_mask |= uint64_t{1} << member;
}

void Monitor::on_failure() {
  has_failed_ = true;
  stop_kernels();
}

void Monitor::before_submit() {
  if (is_armed_ && has_fault() && !group_.failure()) group_.fail(describe_(status_));
}

void Monitor::report() {
  if (!is_armed_ || !has_fault()) return;
  if (!has_failed_) engine_.with_lock([&] { before_submit(); });
  if (has_failed_ && should_print_.exchange(false)) {
    const std::string cause = engine_.with_lock([&] { return std::string(group_.failure()->what()); });
    std::fprintf(stderr, "shoal: the results of this group's graphs are NaNs from now on: %s\n",
                 cause.c_str());
  }
}

void Monitor::check() {
  report();
  if (has_failed_) throw engine_.with_lock([&] { return *group_.failure(); });
  if (has_fault()) throw engine_.with_lock([&] { return describe_(status_); });
}

Error Monitor::departure(int member, const std::string& activity) const {
  const Membership& members = group_.members();
  if (member >= 0 && is_gone(member))
    return error_text::departure(members, group_.topology().local.ranks[member], reasons_[member], activity);
  return Error(Fault::aborted, members.full_name(members.rank()), " gave up ", activity);
}

}  // namespace shoal::direct
