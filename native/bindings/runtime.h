#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "engine/engine.h"
#include "link/fabric/fabric_link.h"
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
  FabricLink fabric;
  Engine engine{{&shm, &tcp, &spray, &fabric}};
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

// How often a waiting thread lets Python look at its signals.
constexpr Duration kSignalCheck = std::chrono::milliseconds(100);

inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

inline Duration from_seconds(double seconds) {
  const double within_a_century = std::clamp(seconds, 0.0, 3e9);
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(within_a_century));
}

}  // namespace shoal
