#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "engine/engine.h"
#include "link/shm/shm_link.h"
#include "link/spray/spray_link.h"

namespace shoal {

namespace nb = nanobind;

// The process's engine and links. A forked child gets its own, and leaves its parent's untouched.
struct Runtime {
  static Runtime& current();
  bool inherited() const { return generation != fork_generation(); }

  ShmLink shm;
  TcpLink tcp;
  SprayLink spray;
  Engine engine{{&shm, &tcp, &spray}};
  const unsigned generation = fork_generation();
};

class ReleasedGil {
 public:
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is ending a daemon thread. Unwinding through C++ frames would abort the process.
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

template <class Work>
auto without_gil(Work work) {
  ReleasedGil released;
  return work();
}

inline Duration from_seconds(double seconds) {
  const double within_a_century = std::clamp(seconds, 0.0, 3e9);
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(within_a_century));
}

}  // namespace shoal
