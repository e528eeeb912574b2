#pragma once

#include "link/tcp/ip.h"

namespace shoal {

class TcpLink : public StreamLink {
 public:
  TcpLink();

  // Listens on `ip` alone, at the first free port of the range (0 to 0: any). Asking again gives the same.
  // A link must listen before it adds peers, because they call back.
  Address listen(const std::string& ip, uint16_t first_port = 0, uint16_t last_port = 0);

  std::string_view name() const override { return "tcp"; }
  bool poll(std::vector<Event>& events) override;
  bool prepare_sleep(bool expecting) override;
  void end_sleep() override { polls_until_sockets_ = 0; }

 protected:
  static void send_at_once(int socket);

 private:
  SocketAddress locate(const Address& address) const override { return locate_ip(address); }
  Address return_address(int socket) const override;
  std::unique_ptr<Outlet> make_outlet(Connection& connection) override;
  std::unique_ptr<Inlet> make_inlet(Connection& connection, Descriptor attachment) override;

  std::vector<Address> listening_;
  unsigned polls_until_sockets_ = 0;
};

}  // namespace shoal
