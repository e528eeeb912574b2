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

Address local_end(int socket) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } name{};
  socklen_t size = sizeof name;
  getsockname(socket, &name.any, &size);
  Address local{.family = name.any.sa_family};
  if (local.family == AF_INET) {
    std::memcpy(local.ip.data(), &name.v4.sin_addr, sizeof name.v4.sin_addr);
    local.port = ntohs(name.v4.sin_port);
  } else {
    std::memcpy(local.ip.data(), &name.v6.sin6_addr, sizeof name.v6.sin6_addr);
    local.port = ntohs(name.v6.sin6_port);
  }
  return local;
}

bool same_ip(const Address& a, const Address& b) { return a.family == b.family && a.ip == b.ip; }

}  // namespace

TcpLink::TcpLink() : StreamLink(kWindow) {}

Address TcpLink::listen(const std::string& ip, uint16_t first_port, uint16_t last_port) {
  Address address = identity_;
  address.family = ip.find(':') == std::string::npos ? AF_INET : AF_INET6;
  if (inet_pton(address.family, ip.c_str(), address.ip.data()) != 1) {
    throw Error(Fault::usage, "\"" + ip + "\" is not an IP address");
  }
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
                                 "; widen SHOAL_PORT_RANGE to one port per rank");
}

SocketAddress TcpLink::locate(const Address& address) const {
  SocketAddress located;
  char ip[INET6_ADDRSTRLEN] = "";
  inet_ntop(address.family, address.ip.data(), ip, sizeof ip);
  if (address.family == AF_INET) {
    sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(address.port)};
    std::memcpy(&v4.sin_addr, address.ip.data(), sizeof v4.sin_addr);
    std::memcpy(&located.storage, &v4, located.size = sizeof v4);
    located.text = ip;
  } else {
    sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = htons(address.port)};
    std::memcpy(&v6.sin6_addr, address.ip.data(), sizeof v6.sin6_addr);
    std::memcpy(&located.storage, &v6, located.size = sizeof v6);
    located.text = std::string("[") + ip + "]";
  }
  located.text += ":" + std::to_string(address.port);
  return located;
}

Address TcpLink::return_address(int socket) const {
  if (listening_.empty()) throw Error(Fault::usage, "the TCP link must listen before it connects");
  const Address local = local_end(socket);
  const auto match =
      std::ranges::find_if(listening_, [&](const Address& open) { return same_ip(open, local); });
  return match == listening_.end() ? listening_.back() : *match;
}

std::unique_ptr<Outlet> TcpLink::make_outlet(Connection& connection) {
  enable(connection.out_socket.number(), IPPROTO_TCP, TCP_NODELAY);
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
