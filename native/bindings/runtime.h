// What all bindings share: the process's engine, and helpers for the GIL, signals and timeouts.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "engine/engine.h"
#include "link/link_types.h"

namespace shoal {

namespace nb = nanobind;

// The process's engine and links. A forked child gets its own, and leaves its parent's untouched.
struct Runtime {
  static Runtime& current();
  Link& link(std::string_view name) const { return *links[&link_type(name) - link_types().data()]; }

  const Links links;  // one for each row of the table
  Engine engine{pointers_to(links)};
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

auto without_gil(auto work) {
  ReleasedGil released;
  return work();
}

// Runs `work` under the engine's lock. A thread must not hold the GIL while it waits for that lock.
auto with_engine_lock(Engine& engine, auto work) {
  return without_gil([&] { return engine.with_lock(work); });
}

// How often a waiting thread lets Python look at its signals.
constexpr Duration kSignalCheckInterval = 100ms;

inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::tuple names_to_python(const auto& table) {
  nb::list names;
  for (const auto& row : table) names.append(row.name);
  return nb::tuple(names);
}

inline Duration from_seconds(double seconds) {
  const double within_a_century = std::clamp(seconds, 0.0, 3e9);
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(within_a_century));
}

}  // namespace shoal
