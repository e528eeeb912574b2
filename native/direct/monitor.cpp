#include "direct/monitor.h"

#include <bit>

#include "base/thread.h"
#include "engine/error_text.h"

namespace shoal::direct {
namespace {

constexpr auto kTick = 50ms;

std::string describe(const Membership& members, const Signature& signature) {
  if (signature.operation == kSendRecv) {
    return concat("a send or recv(", signature.count, " x ", info(signature.dtype).name, ", tag ",
                  signature.root, ")");
  }
  return error_text::describe(members, signature);
}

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

Monitor::Monitor(Engine& engine, Group& group, const device::Device& device)
    : engine_(engine),
      group_(group),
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
  if (is_armed_ && has_fault() && !group_.failure()) group_.fail(error());
}

void Monitor::report() {
  if (is_armed_ && has_fault() && !has_failed_) engine_.with_lock([&] { before_submit(); });
}

void Monitor::check() {
  report();
  if (has_failed_) throw engine_.with_lock([&] { return *group_.failure(); });
}

Error Monitor::error() const {
  const Membership& members = group_.members();
  const std::vector<int>& ranks = group_.topology().local.ranks;
  const int member = std::countr_zero(status_.culprit_mask);
  const Signature &ours = status_.ours, &theirs = status_.theirs;
  const std::string us = members.full_name(members.rank()), them = members.full_name(ranks[member]);
  const std::string activity = describe(members, ours) + " on the GPU" + members.on_group();
  if (status_.fault == Status::timeout) {
    std::set<int> late;
    for (size_t index = 0; index < ranks.size(); ++index) {
      if (status_.culprit_mask >> index & 1) late.insert(ranks[index]);
    }
    return error_text::timeout(members, status_.limit * 1ms, activity,
                               members.names(late) + " did not call it on the GPU");
  }
  if (status_.fault == Status::gone) {
    return is_gone(member) ? error_text::departure(members, ranks[member], reasons_[member], activity)
                           : Error(Fault::aborted, us, " gave up ", activity);
  }
  if (ours.operation == operation_named("all_to_all") && theirs.operation == ours.operation &&
      theirs.dtype == ours.dtype) {
    // In an all_to_all, `count` has the bytes that a rank sends to the other, and `shape` those that it
    // expects.
    const size_t size = info(ours.dtype).size;
    return Error(Fault::mismatch, "ranks disagree on the splits of ", activity, ": ", us, " sends ",
                 ours.count / size, " elements and expects ", ours.shape / size, ", but ", them, " sends ",
                 theirs.count / size, " and expects ", theirs.shape / size);
  }
  const std::string own = describe(members, ours), other = describe(members, theirs);
  return Error(Fault::mismatch, "ranks disagree on a call on the GPU", members.on_group(), ": ", us,
               " called ", own, ", but ", them, " called ", other,
               own == other ? " with blocks of other sizes" : "",
               "; every rank must make the same calls in the same order");
}

}  // namespace shoal::direct
