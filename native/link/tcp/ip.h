// Converts IP addresses between text, a link's Address and the kernel's sockaddr.
#pragma once

#include "link/stream/stream_link.h"

namespace shoal {

Address parse_ip(const std::string& ip);
Address address_of(const sockaddr& name);
Address local_address(int socket);
SocketAddress ip_socket_address(const Address& address);

}  // namespace shoal
