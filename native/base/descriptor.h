#pragma once

#include <functional>
#include <utility>

namespace shoal {

// An owned file descriptor. A forked child closes its copy at once: otherwise a DataLoader worker would
// keep the sockets of a dead rank open, and hide its death.
class Descriptor {
 public:
  Descriptor() = default;
  // Calls `open` with forks held off. If it returns -1 the result is empty and errno is kept.
  explicit Descriptor(const std::function<int()>& open);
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

// Changes in a forked child, where all that was made before the fork must be left untouched.
unsigned fork_generation();

// A descriptor that one thread makes readable to wake another.
class Bell {
 public:
  Bell();
  int number() const { return descriptor_.number(); }
  void ring();
  void clear();

 private:
  Descriptor descriptor_;
};

}  // namespace shoal
