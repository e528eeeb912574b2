// Swift (Kumar et al., SIGCOMM 2020). Below a target delay the window grows by a step per round trip. Above
// the target, the window shrinks in proportion to the excess, at most once per round trip. The target rises
// as the window falls, so that many flows share a queue fairly. The constants suit bursts of 64 KiB.
#include <cmath>

#include "link/spray/congestion.h"

namespace shoal::spray {
namespace {

constexpr Duration kQueue = 3ms, kScalingRange = 20ms;
constexpr double kScalingFrom = 64 * KiB, kScalingTo = 1 * MiB;
constexpr double kStep = 32 * KiB, kBeta = 0.8, kDeepestCut = 0.5, kCutOnLoss = 0.3;

class Swift final : public Congestion {
 public:
  Room room(Load load) const override { return room_in(window_, load); }

  void on_ack(size_t bytes, const RoundTrip& delay, bool is_limiting, Time now) override {
    const double excess = (delay.smooth - delay.min - queue_allowed()) / (delay.smooth + 1.0ns);
    if (excess > 0) {
      if (now - last_cut_ > delay.smooth) cut(std::min(kBeta * excess, kDeepestCut), now);
    } else if (is_limiting) {
      // Until the first cut the window doubles, since the network's speed is not known.
      const double step = last_cut_ == Time() ? window_ : std::min(kStep, window_ / 8);
      window_ = std::min(window_ + step * bytes / window_, kMaxWindow);
    }
  }

  void on_loss(Time sent, Time now) override {
    if (sent <= last_cut_) return;
    const double before = window_;
    cut(kCutOnLoss, now);
    lost_packet_sent_ = sent;
    before_cut_ = before;
  }

  void on_false_loss(Time sent) override {
    if (sent == lost_packet_sent_) window_ = std::max(window_, before_cut_);
  }

 private:
  Duration queue_allowed() const {
    const double to = 1 / std::sqrt(kScalingTo), from = 1 / std::sqrt(kScalingFrom);
    const double share = std::clamp((1 / std::sqrt(window_) - to) / (from - to), 0.0, 1.0);
    return kQueue + std::chrono::duration_cast<Duration>(kScalingRange * share);
  }

  void cut(double share, Time now) {
    window_ = std::max(window_ * (1 - share), kMinWindow);
    last_cut_ = now;
    lost_packet_sent_ = {};
  }

  double window_ = kFirstWindow, before_cut_ = 0;
  Time last_cut_, lost_packet_sent_;
};

}  // namespace

std::unique_ptr<Congestion> make_swift() { return std::make_unique<Swift>(); }

}  // namespace shoal::spray
