// File descriptors, and what happens to them in a forked child.
#pragma once

#include <atomic>
#include <functional>
#include <utility>

namespace shoal {

// An owned file descriptor. A forked child closes its copy at once: otherwise a DataLoader worker would
// keep the sockets of a dead rank open, and hide its death.
class Descriptor {
 public:
  Descriptor() = default;
  // Calls `open` while no fork can happen. If it returns -1, the descriptor is empty and errno says why.
  explicit Descriptor(const std::function<int()>& open);
  // Throws "could not <attempt>" if `open` fails.
  Descriptor(const char* attempt, const std::function<int()>& open);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    close();
    number_ = std::exchange(other.number_, -1);
    return *this;
  }
  ~Descriptor() { close(); }

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  void close();

 private:
  int number_ = -1;
};

// Tells a forked child that an object belongs to its parent. The child must neither use nor destroy it.
class ForkGuard {
 public:
  ForkGuard();
  bool is_inherited() const;
  // Throws if the object is inherited. `what` names it, such as "group".
  void check(const char* what) const;

 private:
  const unsigned generation_;
};

// Returns this process's T, which is never destroyed. A forked child gets a new one.
template <class T>
T& one_per_process() {
  struct Guarded {
    ForkGuard guard;
    T value;
  };
  static std::atomic<Guarded*> current = nullptr;
  Guarded* seen = current;
  if (seen && !seen->guard.is_inherited()) return seen->value;
  auto* made = new Guarded;
  if (current.compare_exchange_strong(seen, made)) return made->value;
  delete made;
  return seen->value;
}

// A descriptor that one thread makes readable to wake another.
class Doorbell {
 public:
  Doorbell();
  int number() const { return descriptor_.number(); }
  void ring();
  void clear();

 private:
  Descriptor descriptor_;
};

}  // namespace shoal
