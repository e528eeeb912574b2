#include "nccl/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <cstring>

#include "link/spray/spray_link.h"
#include "link/tcp/ip.h"
#include "nccl/variables.h"

namespace shoal::nccl {
namespace {

// One of an interface's addresses.
struct Candidate : Interface {
  Address address, netmask;
};
using Candidates = std::vector<Candidate>;

// Returns the addresses of the interfaces that are up, IPv4 first. A link cannot use link-local IPv6.
Candidates list_candidates() {
  Candidates found;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) throw_errno("list the interfaces");
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = all; entry; entry = entry->ifa_next) {
      if (!entry->ifa_addr || !entry->ifa_netmask || entry->ifa_addr->sa_family != family) continue;
      char ip[NI_MAXHOST];
      if (getnameinfo(entry->ifa_addr, sizeof(sockaddr_storage), ip, sizeof ip, nullptr, 0, NI_NUMERICHOST))
        continue;
      if (!(entry->ifa_flags & IFF_RUNNING) || std::strchr(ip, '%')) continue;
      found.push_back({{entry->ifa_name, ip}, address_of(*entry->ifa_addr), address_of(*entry->ifa_netmask)});
    }
  }
  freeifaddrs(all);
  return found;
}

// NCCL ignores other values, so they are no error here either.
uint32_t forced_family() {
  const std::string name = variable("NCCL_SOCKET_FAMILY");
  return name == "AF_INET" ? AF_INET : name == "AF_INET6" ? AF_INET6 : AF_UNSPEC;
}

// A pattern lists prefixes. After "=" it lists whole names, and after "^" the names to leave out.
bool matches_pattern(const std::string& name, std::string pattern) {
  const bool excludes = pattern.starts_with('^');
  const bool is_exact = pattern.erase(0, excludes).starts_with('=');
  const auto matches = [&](const std::string& part) {
    return !part.empty() && (is_exact ? name == part : name.starts_with(part));
  };
  return std::ranges::any_of(split(pattern.substr(is_exact), ','), matches) != excludes;
}

// Returns up to `limit` interfaces that match, each with its first address of a permitted family.
std::vector<Interface> matching(const Candidates& all, const std::string& pattern, size_t limit = 1) {
  const uint32_t family = forced_family();
  std::vector<Interface> found;
  for (const Candidate& candidate : all) {
    if (family != AF_UNSPEC && candidate.address.family != family) continue;
    if (found.size() == limit || std::ranges::count(found, candidate.name, &Interface::name)) continue;
    if (matches_pattern(candidate.name, pattern)) found.push_back(candidate);
  }
  return found;
}

// NCCL_COMM_ID is "host:port" or "[IPv6 address]:port".
Address resolve_comm_id(const std::string& id) {
  const std::string host = id.starts_with('[') ? id.substr(1, id.find(']') - 1) : id.substr(0, id.find(':'));
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found))
    refuse("NCCL_COMM_ID", concat("its host could not be resolved: ", gai_strerror(error)));
  const Address address = address_of(*found->ai_addr);
  freeaddrinfo(found);
  return address;
}

bool is_in_subnet(const Address& address, const Candidate& candidate) {
  for (size_t index = 0; index < address.ip.size(); ++index) {
    if ((address.ip[index] ^ candidate.address.ip[index]) & candidate.netmask.ip[index]) return false;
  }
  return address.family == candidate.address.family;
}

// Returns one interface at most, because nothing says that the others reach the peers.
std::vector<Interface> choose_by_default(const Candidates& all) {
  if (auto found = matching(all, "ib"); !found.empty()) return found;
  if (const std::string id = variable("NCCL_COMM_ID"); !id.empty()) {
    const Address root = resolve_comm_id(id);
    for (const Candidate& candidate : all) {
      if (is_in_subnet(root, candidate)) return {candidate};
    }
  }
  for (const char* pattern : {"^docker,lo,virbr", "docker", "lo", "virbr"}) {
    if (auto found = matching(all, pattern); !found.empty()) return found;
  }
  return {};
}

}  // namespace

std::vector<Interface> choose_interfaces() {
  const Candidates all = list_candidates();
  const std::string condition =
      forced_family() == AF_UNSPEC ? "" : " with NCCL_SOCKET_FAMILY=" + variable("NCCL_SOCKET_FAMILY");
  std::vector<Interface> chosen;
  if (const std::string names = variable("SHOAL_SOCKET_IFNAME"); !names.empty()) {
    for (const std::string& name : split(names, ','))
      std::ranges::copy(matching(all, "=" + name), std::back_inserter(chosen));
    if (chosen.empty()) refuse("SHOAL_SOCKET_IFNAME", "no such interface is up" + condition);
  } else if (const std::string pattern = variable("NCCL_SOCKET_IFNAME"); !pattern.empty()) {
    chosen = matching(all, pattern, SprayLink::kMaxInterfaces);
    if (chosen.empty()) refuse("NCCL_SOCKET_IFNAME", "no such interface is up" + condition);
  } else {
    chosen = choose_by_default(all);
    if (chosen.empty()) throw Error(Fault::usage, "no network interface is up", condition);
  }
  return chosen;
}

}  // namespace shoal::nccl
