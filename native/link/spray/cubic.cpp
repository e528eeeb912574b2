// CUBIC (RFC 9438). After a loss the window follows a cubic curve in time, which is flat at the `peak` where
// that loss came. It never falls behind what Reno would have.
#include <cmath>

#include "link/spray/congestion.h"

namespace shoal::spray {
namespace {

constexpr double kC = 0.4 * kPacket, kBeta = 0.7, kRenoStep = 3 * (1 - kBeta) / (1 + kBeta);

class Cubic final : public Congestion {
 public:
  Room room(Load load) const override { return room_in(curve_.window, load); }

  void on_ack(size_t bytes, const RoundTrip& delay, bool is_limiting, Time now) override {
    const Duration since = now - std::exchange(last_ack_, now);
    if (!is_limiting) return;
    if (curve_.peak == 0) {  // slow start, until the first loss
      curve_.window = std::min(curve_.window + bytes, kMaxWindow);
      return;
    }
    // A gap between acknowledgements counts for at most two round trips.
    curve_.age += std::min(since, 2 * delay.smooth);
    const double past_peak = (curve_.age + delay.smooth) / 1.0s - curve_.seconds_to_peak;
    const double target =
        std::clamp(kC * std::pow(past_peak, 3) + curve_.peak, curve_.window, 1.5 * curve_.window);
    curve_.reno += (curve_.reno < curve_.peak ? kRenoStep : 1) * kPacket * bytes / curve_.window;
    curve_.window = std::min(
        std::max(curve_.window + (target - curve_.window) * bytes / curve_.window, curve_.reno), kMaxWindow);
  }

  void on_loss(Time sent, Time now) override {
    if (sent <= last_cut_) return;
    before_cut_ = curve_;
    // Fast convergence: aim lower if the loss came before the last peak was regained.
    curve_.peak = curve_.window < curve_.peak ? curve_.window * (1 + kBeta) / 2 : curve_.window;
    curve_.reno = curve_.window = std::max(curve_.window * kBeta, kMinWindow);
    curve_.seconds_to_peak = std::cbrt((curve_.peak - curve_.window) / kC);
    curve_.age = {};
    last_cut_ = now;
    lost_packet_sent_ = sent;
  }

  void on_false_loss(Time sent) override {
    if (sent == lost_packet_sent_) curve_ = before_cut_;
  }

 private:
  struct Curve {
    double window = kFirstWindow, peak = 0, reno = 0, seconds_to_peak = 0;
    Duration age{};
  } curve_, before_cut_;
  Time last_cut_, lost_packet_sent_, last_ack_;
};

}  // namespace

std::unique_ptr<Congestion> make_cubic() { return std::make_unique<Cubic>(); }

}  // namespace shoal::spray
