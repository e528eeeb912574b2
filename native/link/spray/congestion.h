// Congestion control limits the bytes that a flow has in the network. One controller serves all its paths.
#pragma once

#include <memory>

#include "base/bytes.h"
#include "link/spray/round_trip.h"

namespace shoal::spray {

struct Load {
  size_t in_flight;
  int32_t credit;  // granted, and not spent
};

class Congestion {
 public:
  struct Room {
    bool is_open;
    size_t burst;  // the most to send at once
  };

  virtual ~Congestion() = default;
  virtual Room room(Load load) const = 0;
  // `delay` leaves out the time spent in the hosts. `is_limiting` says that the window held the sender back;
  // only then may the window grow.
  virtual void on_ack(size_t bytes, const RoundTrip& delay, bool is_limiting, Time now) = 0;
  virtual void on_loss(Time sent, Time now) = 0;
  // A transmission that was reported to on_loss() has arrived after all.
  virtual void on_false_loss(Time sent) = 0;
};

constexpr double kPacket = 1424;  // the payload of a packet at an MTU of 1500
constexpr double kFirstWindow = 64 * KiB, kMinWindow = 4 * kPacket, kMaxWindow = 16 * MiB;

inline Congestion::Room room_in(double window, Load load) {
  return {load.in_flight < window,
          static_cast<size_t>(std::clamp(window / 32, std::min(window / 4, 16.0 * KiB), window))};
}

std::unique_ptr<Congestion> make_swift();
std::unique_ptr<Congestion> make_credits();
std::unique_ptr<Congestion> make_cubic();

struct Controller {
  const char* name;
  std::unique_ptr<Congestion> (*create)();
  bool needs_credit = false;  // whether the sender asks the receiver for credit
};

// The table of congestion controllers, which SHOAL_CONGESTION chooses from. The first is the default.
inline constexpr Controller kControllers[] = {
    {"swift", make_swift},
    {.name = "credits", .create = make_credits, .needs_credit = true},
    {"cubic", make_cubic},
};

}  // namespace shoal::spray
