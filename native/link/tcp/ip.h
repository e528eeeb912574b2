#pragma once

#include "link/stream/stream_link.h"

namespace shoal {

Address parse_ip(const std::string& ip);
Address address_of(const sockaddr& name);
Address local_end(int socket);
SocketAddress locate_ip(const Address& address);

}  // namespace shoal
