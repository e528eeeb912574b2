#include "link/spray/paths.h"

namespace shoal::spray {
namespace {

constexpr int kDraws = 8;
constexpr size_t kMaxFresh = 16;
constexpr int kLossesUntilDead = 3;
constexpr Duration kMaxSuspension = 1s;

}  // namespace

int Paths::draw(Time now) {
  int index = 0;
  for (int draws = 0; draws < kDraws; ++draws) {
    index = alive_[mix(++random_, 0) % alive_.size()];
    if (paths_[index].suspended_until <= now) break;
  }
  return index;
}

// An old measurement fades into the usual delay, so that a path that was once slow is tried again.
double Paths::cost(const Path& path, Time now) const {
  const double trust = 1 / (1 + (now - path.measured) / (path.delay + usual_ + 1.0us));
  const double delay = (trust * path.delay + (1 - trust) * usual_) / 1ns;
  return delay * (1 + 4 * trust * path.loss) + (path.suspended_until > now ? 1e12 : 0);
}

int Paths::any(Time now) { return alive_.empty() ? kTunnel : draw(now); }

int Paths::choose(Time now) {
  if (alive_.empty()) return kTunnel;
  // Measurements soon go stale, so one of the two candidates is a path that has only just answered.
  int one = draw(now);
  if (!fresh_.empty()) {
    std::swap(fresh_[mix(++random_, 0) % fresh_.size()], fresh_.back());
    if (paths_[fresh_.back()].alive) one = fresh_.back();
    fresh_.pop_back();
  }
  const int other = draw(now);
  return cost(paths_[one], now) <= cost(paths_[other], now) ? one : other;
}

void Paths::on_answer(int index, Duration delay, Duration usual, Time now) {
  Path& path = (*this)[index];
  path.delay = delay;
  path.measured = now;
  path.losses_in_a_row = 0;
  path.loss *= 0.875f;
  if (is_outlier(delay, usual)) path.suspended_until = now + std::min(16 * delay, kMaxSuspension);
  usual_ = usual;
  if (index == kTunnel) return;
  if (!std::exchange(path.alive, true)) alive_.push_back(index);
  if (fresh_.size() == kMaxFresh) fresh_.erase(fresh_.begin());
  fresh_.push_back(index);
}

void Paths::on_loss(int index, Duration usual, Time now) {
  Path& path = (*this)[index];
  path.loss += (1 - path.loss) / 8;
  path.suspended_until = std::max(path.suspended_until, now + std::min(4 * usual + 4ms, kMaxSuspension));
  if (path.alive && ++path.losses_in_a_row >= kLossesUntilDead) kill(index, now);
}

void Paths::kill(int index, Time now) {
  Path& path = paths_[index];
  path.alive = false;
  path.probe_at = now;
  path.probe_interval = Path().probe_interval;
  std::erase(alive_, index);
}

void Paths::give_up_all(Time now) {
  while (!alive_.empty()) kill(alive_.back(), now);
}

}  // namespace shoal::spray
