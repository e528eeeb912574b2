// A UDP socket of the spray link, which all its peers share.
#pragma once

#include <list>

#include "link/spray/packet.h"
#include "link/tcp/ip.h"

namespace shoal::spray {

class UdpSocket {
 public:
  using Sink = std::function<void(ConstBytes packet, Time arrival, Time now)>;

  // The socket converts to false if it cannot be bound. Without `offloads` it uses neither GSO nor GRO.
  UdpSocket(const SocketAddress& own, bool offloads);
  explicit operator bool() const { return static_cast<bool>(socket_); }
  int number() const { return socket_.number(); }
  // The bytes that the socket's receive buffer holds.
  size_t capacity() const;

  // Takes `parts` as PacketSink::transmit does. It returns false if the packets are too large for the path,
  // and are therefore sent as fragments.
  bool send(const SocketAddress& to, std::span<const ConstBytes> parts);
  // Reads a bounded amount.
  void receive(const Sink& sink);

  std::optional<Poller::Watch> watch;

 private:
  Descriptor socket_;
  bool has_gso_ = false;
};

// The largest UDP payload that the kernel believes to reach `to` whole.
size_t max_packet_size(const SocketAddress& to);

}  // namespace shoal::spray
