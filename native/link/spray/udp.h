// A process's UDP sockets, which all its peers share.
#pragma once

#include <list>

#include "link/spray/packet.h"
#include "link/stream/stream_link.h"

namespace shoal::spray {

class UdpSocket {
 public:
  using Sink = std::function<void(ConstBytes packet, Time arrival, Time now)>;

  // Empty, with errno set, if it cannot be bound. Without `offloads` it uses neither GSO nor GRO.
  UdpSocket(const SocketAddress& own, bool offloads);
  explicit operator bool() const { return static_cast<bool>(socket_); }
  int number() const { return socket_.number(); }
  // How much it can hold until it is read.
  size_t capacity() const;

  // As Wire::transmit. False if the packets are too large for the path: they are then sent as fragments.
  bool send(const SocketAddress& to, std::span<const ConstBytes> parts);
  // Reads a bounded amount.
  void receive(const Sink& sink);

  std::optional<Poller::Watch> watch;

 private:
  Descriptor socket_;
  bool has_gso_;
};

// The largest UDP payload that the kernel believes to reach `to` whole.
size_t largest_packet(const SocketAddress& to);

}  // namespace shoal::spray
