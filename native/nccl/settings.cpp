#include "nccl/settings.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/table.h"
#include "link/spray/congestion.h"

namespace shoal::nccl {
namespace {

constexpr int kUnknownSpeed = 10'000;  // in Mbit/s

struct Interface {
  std::string name, ip;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  std::string text = value ? value : "";
  std::erase(text, ' ');
  return text;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

[[noreturn]] void refuse(const char* name, const std::string& advice) {
  throw Error(Fault::usage, name, "=", variable(name), " is not valid; ", advice);
}

size_t number_in(const std::string& text, size_t limit, const char* name) {
  size_t number = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr != end || number < 1 || number > limit) {
    refuse(name, "give numbers from 1 to " + std::to_string(limit));
  }
  return number;
}

// Returns the interfaces that are up, with one address each. IPv4 is preferred.
std::vector<Interface> interfaces() {
  std::vector<Interface> found;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) throw_errno("list the interfaces");
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* interface = all; interface; interface = interface->ifa_next) {
      char ip[NI_MAXHOST];
      if (!interface->ifa_addr || interface->ifa_addr->sa_family != family ||
          !(interface->ifa_flags & IFF_RUNNING))
        continue;
      if (getnameinfo(interface->ifa_addr, sizeof(sockaddr_storage), ip, sizeof ip, nullptr, 0,
                      NI_NUMERICHOST))
        continue;
      const bool is_known = std::ranges::count(found, interface->ifa_name, &Interface::name);
      if (!is_known && !std::strchr(ip, '%')) found.push_back({interface->ifa_name, ip});
    }
  }
  freeifaddrs(all);
  return found;
}

// NCCL_SOCKET_IFNAME lists prefixes. After "=" it lists whole names, and after "^" the names to leave out.
bool matches_pattern(const std::string& name, std::string pattern) {
  const bool excludes = pattern.starts_with('^');
  const bool is_exact = pattern.erase(0, excludes).starts_with('=');
  const auto matches = [&](const std::string& part) {
    return is_exact ? name == part : name.starts_with(part);
  };
  return std::ranges::any_of(split(pattern.substr(is_exact), ','), matches) != excludes;
}

std::vector<Interface> choose_interfaces() {
  const std::vector<Interface> all = interfaces();
  const std::string shoal_names = variable("SHOAL_SOCKET_IFNAME"),
                    nccl_pattern = variable("NCCL_SOCKET_IFNAME");
  std::vector<Interface> chosen;
  for (const std::string& name : split(shoal_names, ',')) {
    std::ranges::copy_if(all, std::back_inserter(chosen),
                         [&](const Interface& interface) { return interface.name == name; });
  }
  for (const std::string& pattern : nccl_pattern.empty() ? std::vector<std::string>{"^lo,docker,virbr", "lo"}
                                                         : std::vector{nccl_pattern}) {
    const auto first = std::ranges::find_if(
        all, [&](const Interface& interface) { return matches_pattern(interface.name, pattern); });
    if (shoal_names.empty() && chosen.empty() && first != all.end()) chosen.push_back(*first);
  }
  if (chosen.empty())
    refuse(shoal_names.empty() ? "NCCL_SOCKET_IFNAME" : "SHOAL_SOCKET_IFNAME", "no such interface is up");
  return chosen;
}

}  // namespace

Settings Settings::read() {
  Settings settings;
  LinkOptions& options = settings.options;
  for (const Interface& interface : choose_interfaces()) {
    int speed = 0;
    std::ifstream("/sys/class/net/" + interface.name + "/speed") >> speed;
    settings.megabits += speed > 0 ? speed : kUnknownSpeed;
    settings.names += (settings.names.empty() ? "" : "+") + interface.name;
    options.ips.push_back(interface.ip);
  }
  if (const std::string name = lower_case(variable("SHOAL_CONGESTION")); !name.empty()) {
    const std::optional<size_t> row = find_named(spray::kControllers, name);
    if (!row) refuse("SHOAL_CONGESTION", choose_from(spray::kControllers));
    options.controller = *row;
  }
  if (const std::string paths = variable("SHOAL_PATHS"); !paths.empty()) {
    options.paths = number_in(paths, LinkOptions::kMaxPaths, "SHOAL_PATHS");
  }
  std::string range = variable("SHOAL_PORT_RANGE");
  std::ranges::replace(range, ':', '-');
  if (const auto ports = split(range, '-'); !ports.empty()) {
    options.first_port = number_in(ports.front(), UINT16_MAX, "SHOAL_PORT_RANGE");
    options.last_port = number_in(ports.back(), UINT16_MAX, "SHOAL_PORT_RANGE");
  }
  // The variable also serves Shoal's shoal_names groups, so a link that the plugin does not offer is no
  // error.
  for (const LinkType& type : link_types()) {
    if (type.nccl_label && type.name == lower_case(variable("SHOAL_TRANSPORT"))) settings.link = &type;
  }
  options.offloads = variable("SHOAL_UDP_OFFLOAD") != "0";
  return settings;
}

bool has_rdma_devices() {
  std::error_code error;
  return !std::filesystem::is_empty("/sys/class/infiniband", error) && !error;
}

}  // namespace shoal::nccl
