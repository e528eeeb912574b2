// Sends memory without copying it, by passing its pages through a pipe into a socket.
#pragma once

#include <memory>

#include "base/bytes.h"
#include "base/descriptor.h"

namespace shoal {

// The kernel reads the pages at some later time, so they must not change until the peer has received them.
class PageLender {
 public:
  static constexpr size_t kMinSize = 768 * KiB;

  // Returns null if the process has its share of pipes already, or if the kernel refuses one.
  static std::unique_ptr<PageLender> create();
  ~PageLender();

  // The shortest message for which the saved copy outweighs the round trip of its confirmation.
  static size_t min_size(int socket);

  // Whether the pipe holds bytes. They must reach the socket before anything else does.
  bool is_loaded() const { return in_pipe_ > 0; }
  // Puts the start of `bytes` into the empty pipe. It returns false if this memory cannot be lent.
  bool load(ConstBytes bytes);
  // Moves bytes from the pipe to the socket, and returns what send() would.
  ssize_t send(int socket);

 private:
  PageLender();

  Descriptor read_end_, write_end_;
  size_t in_pipe_ = 0;
};

}  // namespace shoal
