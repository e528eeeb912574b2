#include "link/tcp/tcp_link.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

#include "link/tcp/socket_ends.h"

namespace shoal {
namespace {

constexpr size_t kWindow = 1 * MiB;
// With no peer yet, the sockets can only bring a first caller.
constexpr unsigned kPollsPerIdleCheck = 1024;

void enable(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

bool same_ip(const Address& a, const Address& b) { return a.family == b.family && a.ip == b.ip; }

}  // namespace

TcpLink::TcpLink() : StreamLink(kWindow) {}

void TcpLink::send_at_once(int socket) { enable(socket, IPPROTO_TCP, TCP_NODELAY); }

Address TcpLink::listen(const std::string& ip, uint16_t first_port, uint16_t last_port) {
  Address address = parse_ip(ip);
  address.id = identity_.id;
  address.secret = identity_.secret;
  for (const Address& open : listening_) {
    if (same_ip(open, address) && (last_port == 0 || (open.port >= first_port && open.port <= last_port))) {
      return open;
    }
  }
  for (address.port = first_port; address.port <= last_port; ++address.port) {
    Descriptor socket = open_socket(address.family);
    if (!socket) throw_errno("open a socket on " + ip);
    const SocketAddress own = locate(address);
    enable(socket.number(), SOL_SOCKET, SO_REUSEADDR);
    // Two processes may bind one port at once; only one of them gets to listen.
    if (bind(socket.number(), own.get(), own.size) == 0 && ::listen(socket.number(), SOMAXCONN) == 0) {
      address.port = local_end(socket.number()).port;
      accept_on(std::move(socket));
      return listening_.emplace_back(address);
    }
    if (errno != EADDRINUSE) throw_errno("listen on " + own.text);
  }
  throw Error(Fault::system, "no port from " + std::to_string(first_port) + " to " +
                                 std::to_string(last_port) + " is free on " + ip +
                                 "; widen SHOAL_PORT_RANGE to two ports per rank");
}

Address TcpLink::return_address(int socket) const {
  if (listening_.empty()) throw Error(Fault::usage, "the TCP link must listen before it connects");
  const Address local = local_end(socket);
  const auto match =
      std::ranges::find_if(listening_, [&](const Address& open) { return same_ip(open, local); });
  return match == listening_.end() ? listening_.back() : *match;
}

std::unique_ptr<Outlet> TcpLink::make_outlet(Connection& connection) {
  send_at_once(connection.out_socket.number());
  return std::make_unique<SocketWriter>(connection);
}

std::unique_ptr<Inlet> TcpLink::make_inlet(Connection& connection, Descriptor) {
  return std::make_unique<SocketReader>(connection);
}

bool TcpLink::poll(std::vector<Event>& events) {
  bool moved = false;
  if (!connections().empty() || polls_until_sockets_-- == 0) {
    moved = !listening_.empty() && service_sockets();
    polls_until_sockets_ = moved ? 0 : kPollsPerIdleCheck;
  }
  return report(events) || moved;
}

bool TcpLink::prepare_sleep(bool) { return !has_events(); }

}  // namespace shoal
