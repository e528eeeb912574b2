// The measurements of each path, and the choice among the paths. A path carries data only once it has
// answered a probe. One that is far slower than the rest is *suspended* for a while, and one that keeps
// losing packets is *dead* until a probe gets through again.
#pragma once

#include <vector>

#include "link/spray/packet.h"
#include "link/spray/round_trip.h"

namespace shoal::spray {

struct Path {
  bool alive = false;
  int losses_in_a_row = 0;
  float loss = 0;  // the smoothed loss rate
  Duration delay{};
  Time measured, suspended_until, probe_at;
  Duration probe_interval = 50ms;
  uint64_t bytes = 0, resends = 0;  // `resends` counts lost segments
};

inline bool is_outlier(Duration delay, Duration usual) { return delay > 2 * usual + 1ms; }

class Paths {
 public:
  explicit Paths(uint64_t seed) : random_(seed) {}

  void resize(size_t count) { paths_.resize(count); }
  std::span<const Path> all() const { return paths_; }
  Path& operator[](int index) { return index == kTunnel ? tunnel_ : paths_[index]; }
  const Path& tunnel() const { return tunnel_; }
  bool any_alive() const { return !alive_.empty(); }

  // Returns the better of two random paths, or the tunnel if no path is alive.
  int choose(Time now);
  // Returns a random path, for a packet that is too small for the choice to matter.
  int any(Time now);
  // `usual` is the smoothed delay over all paths.
  void on_answer(int index, Duration delay, Duration usual, Time now);
  void on_loss(int index, Duration usual, Time now);
  void give_up_all(Time now);

 private:
  int draw(Time now);
  double cost(const Path& path, Time now) const;
  void kill(int index, Time now);

  std::vector<Path> paths_;
  Path tunnel_;
  std::vector<int> alive_, fresh_;  // Fresh paths have answered most recently.
  Duration usual_{};
  uint64_t random_;
};

}  // namespace shoal::spray
