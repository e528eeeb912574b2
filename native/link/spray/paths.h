// What is known of each path, and the choice among them. A path carries data only once it has answered a
// probe. One that is far slower than the rest is *benched* for a while, and one that keeps losing is *dead*
// until a probe gets through again.
#pragma once

#include <vector>

#include "link/spray/packet.h"
#include "link/spray/round_trip.h"

namespace shoal::spray {

struct Path {
  bool alive = false;
  int strikes = 0;  // losses in a row
  float loss = 0;
  Duration delay{};
  Time measured, benched_until, probe_at;
  Duration probe_interval = 50ms;
  uint64_t bytes = 0, resends = 0;  // segments that it lost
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

  // The better of two at random; the tunnel if none is alive.
  int choose(Time now);
  // For a packet too small to matter.
  int any(Time now);
  // `usual` is the delay over all paths.
  void on_answer(int index, Duration delay, Duration usual, Time now);
  void on_loss(int index, Duration usual, Time now);
  void give_up_all(Time now);

 private:
  int draw(Time now);
  double cost(const Path& path, Time now) const;
  void kill(int index, Time now);

  std::vector<Path> paths_;
  Path tunnel_;
  std::vector<int> alive_, fresh_;
  Duration usual_{};
  uint64_t random_;
};

}  // namespace shoal::spray
