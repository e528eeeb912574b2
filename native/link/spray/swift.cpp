// Swift (Kumar et al., SIGCOMM 2020). Below a target delay the window grows by a step per round trip. Above
// the target, the window shrinks in proportion to the excess, at most once per round trip. The target rises
// as the window falls, so that many flows share a queue fairly. The constants suit bursts of 64 KiB.
//
// A flow that backs off on delay loses to one that backs off only on loss, as most TCP flows do. Such a flow
// shows when a long queue overflows, or stays long although the window is at its minimum. From then until the
// queue has drained, a CUBIC window runs beside Swift's, and the larger of the two applies. That window may
// itself be what fills the queue, so now and then it pauses for a few round trips to find out.
#include <cmath>

#include "link/spray/congestion.h"

namespace shoal::spray {
namespace {

constexpr Duration kDrainedQueue = 1ms, kQueue = 3ms, kLongQueue = 8ms, kScalingRange = 20ms;
constexpr Duration kBetweenPauses = 3s, kOwnQueueMemory = 60s;
constexpr double kScalingFrom = 64 * KiB, kScalingTo = 1 * MiB;
constexpr double kStep = 32 * KiB, kBeta = 0.8, kDeepestCut = 0.5, kCutOnLoss = 0.3;

class Swift final : public Congestion {
 public:
  Room room(Load load) const override {
    const Room own = room_in(window_, load);
    return own.is_open || !competing_ || is_paused_ ? own : competing_->room(load);
  }

  void on_ack(size_t bytes, const RoundTrip& delay, bool is_limiting, Time now) override {
    shortest_ = std::min(shortest_, delay.latest);
    if (now >= round_end_) {
      standing_queue_ = std::exchange(shortest_, Duration::max()) - delay.min;
      round_end_ = now + delay.smooth;
    }
    if (competing_) keep_competing(delay, now);
    if (competing_ && !is_paused_) competing_->on_ack(bytes, delay, is_limiting, now);
    const double excess = (delay.smooth - delay.min - queue_allowed()) / (delay.smooth + 1.0ns);
    if (excess > 0) {
      if (window_ == kMinWindow && standing_queue_ > kQueue) compete(now);
      if (now - last_cut_ > delay.smooth) cut(std::min(kBeta * excess, kDeepestCut), now);
    } else if (is_limiting) {
      // Until the first cut the window doubles, since the network's speed is not known.
      const double step = last_cut_ == Time() ? window_ : std::min(kStep, window_ / 8);
      window_ = std::min(window_ + step * bytes / window_, kMaxWindow);
    }
  }

  void on_loss(Time sent, Time now) override {
    if (!competing_ && standing_queue_ > kQueue) {
      compete(now);
      // A full queue on the way back drops only acknowledgements, so with a long queue even a false loss
      // counts.
      if (standing_queue_ < kLongQueue || now < own_queue_until_) doubtful_loss_sent_ = sent;
    }
    if (competing_ && sent > heeds_losses_from_) competing_->on_loss(sent, now);
    if (sent <= last_cut_) return;
    const double before = window_;
    cut(kCutOnLoss, now);
    lost_packet_sent_ = sent;
    before_cut_ = before;
  }

  void on_false_loss(Time sent) override {
    if (sent == doubtful_loss_sent_) competing_.reset();
    if (competing_) competing_->on_false_loss(sent);
    if (sent == lost_packet_sent_) window_ = std::max(window_, before_cut_);
  }

 private:
  Duration queue_allowed() const {
    const double to = 1 / std::sqrt(kScalingTo), from = 1 / std::sqrt(kScalingFrom);
    const double share = std::clamp((1 / std::sqrt(window_) - to) / (from - to), 0.0, 1.0);
    return kQueue + std::chrono::duration_cast<Duration>(kScalingRange * share);
  }

  void compete(Time now) {
    if (competing_) return;
    competing_ = make_cubic();
    // The queue is full now, and its losses would end the slow start before the other flow has noticed it.
    heeds_losses_from_ = now + standing_queue_;
    pause_end_ = now;
    is_paused_ = false;
  }

  void keep_competing(const RoundTrip& delay, Time now) {
    const Duration queue = delay.smooth - delay.min;
    if (now > pause_end_ + kBetweenPauses) pause_end_ = now + 3 * delay.smooth, queue_before_pause_ = queue;
    is_paused_ = now < pause_end_;
    const bool is_own_queue = is_paused_ && queue < queue_before_pause_ / 3;
    if (is_own_queue) own_queue_until_ = now + kOwnQueueMemory;
    if (queue < kDrainedQueue || is_own_queue) {
      competing_.reset();
      standing_queue_ = {};
    }
  }

  void cut(double share, Time now) {
    window_ = std::max(window_ * (1 - share), kMinWindow);
    last_cut_ = now;
    lost_packet_sent_ = {};
  }

  double window_ = kFirstWindow, before_cut_ = 0;
  Time last_cut_, lost_packet_sent_;
  // The shortest queueing delay of the last round trip. One slow path does not raise it.
  Duration standing_queue_{};
  Duration shortest_ = Duration::max();  // the shortest delay in this round trip
  Time round_end_;
  std::unique_ptr<Congestion> competing_;
  Time doubtful_loss_sent_;  // If the loss of this packet proves false, the competition that it started ends.
  Time heeds_losses_from_, pause_end_, own_queue_until_;
  Duration queue_before_pause_{};
  bool is_paused_ = false;
};

}  // namespace

std::unique_ptr<Congestion> make_swift() { return std::make_unique<Swift>(); }

}  // namespace shoal::spray
