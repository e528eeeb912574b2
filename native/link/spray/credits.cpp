#include "link/spray/credits.h"

#include "link/spray/congestion.h"

namespace shoal::spray {
namespace {

constexpr int32_t kUnscheduledBytes = 2 * kPacket;
constexpr double kMinBudget = 16 * KiB, kMaxGrant = 60 * KiB, kCut = 0.8, kStep = 1 * KiB;
// The credit of a sender that has been silent for this long no longer counts as outstanding.
constexpr Duration kIdleTimeout = 100ms;

class Credits final : public Congestion {
 public:
  Room room(Load load) const override {
    return {load.credit + kUnscheduledBytes > 0,
            static_cast<size_t>(std::max(load.credit + kUnscheduledBytes, kUnscheduledBytes))};
  }
  void on_ack(size_t, const RoundTrip&, bool, Time) override {}
  void on_loss(Time, Time) override {}
  void on_false_loss(Time) override {}
};

}  // namespace

std::unique_ptr<Congestion> make_credits() { return std::make_unique<Credits>(); }

void CreditScheduler::on_transmission(CreditAccount& account, const Header& header, Time now) {
  account.heard = now;
  const int32_t bytes = ahead(header.spent, account.spent);
  if (bytes < 0) return;
  account.spent = header.spent;
  arrived_since_cut_ += bytes;
  if (!(header.flags & kWantsMore)) {
    account.unlist();
    if (ahead(account.spent, account.granted) > 0) account.granted = account.spent;
    return;
  }
  wanting_.push(account);
  if (!(header.flags & kCongested)) {
    const double step = std::max(kStep, budget_ / 32);
    budget_ = std::min(budget_ + step * std::min(bytes / budget_, 1.0), kMaxWindow);
  } else if (arrived_since_cut_ > 3 * budget_) {
    budget_ = std::max(budget_ * kCut, kMinBudget);
    arrived_since_cut_ = 0;
  }
}

bool CreditScheduler::grant(Time now) {
  double outstanding = 0;
  for (auto next = wanting_.begin(); next != wanting_.end();) {
    CreditAccount& account = *next;
    ++next;
    if (now - account.heard > kIdleTimeout) {
      account.unlist();
    } else {
      outstanding += std::max(ahead(account.granted, account.spent), 0);
    }
  }
  const double amount = std::min(budget_ / 4, kMaxGrant);
  bool has_granted = false;
  for (; !wanting_.empty() && outstanding + amount <= budget_; outstanding += amount) {
    CreditAccount& account = wanting_.pop();
    if (ahead(account.spent, account.granted) > 0) account.granted = account.spent;
    account.granted += static_cast<uint32_t>(amount);
    has_granted = account.needs_ack = true;
    wanting_.push(account);
  }
  return has_granted;
}

}  // namespace shoal::spray
