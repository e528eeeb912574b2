// The table of links. The bindings, Python, the NCCL plugin and the conformance suite all read it, so a new
// link needs only its own folder and a row in link_types.cpp.
#pragma once

#include "link/link.h"

namespace shoal {

struct LinkType {
  const char* name;
  std::unique_ptr<Link> (*construct)();
  // Whether the link reaches other hosts. SHOAL_TRANSPORT can name any such link.
  bool crosses_hosts = true;
  // Whether the network card does the copying, from memory that has been registered with the link.
  bool is_rdma = false;
  // How NCCL's log introduces the link, or null if the NCCL plugin does not offer it.
  const char* nccl_label = nullptr;

  std::unique_ptr<Link> create() const;
};

std::span<const LinkType> link_types();
// Throws if there is no such link.
const LinkType& link_type(std::string_view name);

}  // namespace shoal
