#pragma once

#include "link/stream/stream_link.h"

namespace shoal {

// Between processes of one host. They meet at an abstract Unix socket, which leaves no file behind.
class ShmLink final : public StreamLink {
 public:
  ShmLink();
  const Address& address() const { return identity_; }
  // Proof that it is on this host, where a host name or a boot id may be a copy.
  static bool is_listening(const Address& address);

  std::string_view name() const override { return "shm"; }
  void send(Channel& channel, Transfer& transfer) override;
  Slot borrow(Channel& channel, size_t size) override;
  void commit(Channel& channel, size_t size) override;
  bool poll(std::vector<Event>& events) override;
  bool prepare_sleep(bool expecting) override;
  void end_sleep() override;

 private:
  static SocketAddress socket_of(const Address& address);
  SocketAddress locate(const Address& address) const override { return socket_of(address); }
  Address return_address(int) const override { return identity_; }
  std::unique_ptr<Outlet> make_outlet(Connection& connection) override;
  std::unique_ptr<Inlet> make_inlet(Connection& connection, Descriptor attachment) override;

  unsigned polls_until_sockets_ = 0;
};

}  // namespace shoal
