// Helpers for IP sockets: their options, and addresses as text, as a link's Address and as the kernel's.
#pragma once

#include "link/stream/stream_link.h"

namespace shoal {

inline bool set_option(int socket, int level, int option, int value) {
  return setsockopt(socket, level, option, &value, sizeof value) == 0;
}

// Returns 0 if the option cannot be read.
inline int get_option(int socket, int level, int option) {
  int value = 0;
  socklen_t size = sizeof value;
  getsockopt(socket, level, option, &value, &size);
  return value;
}

Address parse_ip(const std::string& ip);
Address address_of(const sockaddr& name);
Address local_address(int socket);
SocketAddress ip_socket_address(const Address& address);

}  // namespace shoal
