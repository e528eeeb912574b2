#include "link/link_types.h"

#include "base/table.h"
#include "link/fabric/fabric_link.h"
#include "link/shm/shm_link.h"
#include "link/spray/spray_link.h"
#include "link/tcp/tcp_link.h"

namespace shoal {
namespace {

template <class T>
std::unique_ptr<Link> make() {
  return std::make_unique<T>();
}

constexpr LinkType kLinkTypes[] = {
    {.name = "shm", .construct = make<ShmLink>, .crosses_hosts = false},
    {.name = "tcp", .construct = make<TcpLink>},
    {.name = "spray", .construct = make<SprayLink>, .nccl_label = "spraying UDP"},
    {.name = "fabric", .construct = make<FabricLink>, .is_rdma = true, .nccl_label = "libfabric's"},
};

}  // namespace

std::unique_ptr<Link> LinkType::create() const {
  std::unique_ptr<Link> link = construct();
  link->name = name;
  return link;
}

std::span<const LinkType> link_types() { return kLinkTypes; }

const LinkType& link_type(std::string_view name) { return kLinkTypes[index_named(kLinkTypes, name, "link")]; }

}  // namespace shoal
