// A listening link for the tests, made from a row of the table of links.
#pragma once

#include <gtest/gtest.h>

#include "base/table.h"
#include "link/link_types.h"
#include "link/spray/congestion.h"
#include "reordering_link.h"

namespace shoal {

inline size_t controller_named(std::string_view name) {
  return index_named(spray::kControllers, name, "controller");
}

struct Endpoint {
  // `kind` is a link's name, perhaps followed by "_" and a variant, or "reordering" for the fake link.
  explicit Endpoint(const std::string& kind) {
    static unsigned seed = 0;
    LinkOptions options{.ips = {"127.0.0.1"}, .paths = 4, .provider = "tcp"};
    // This variant is the spray link on a kernel without GSO and GRO.
    if (kind == "spray_plain") options.controller = controller_named("credits"), options.offloads = false;
    // Each provider has other rules for registered memory. The basic ones are those of RDMA cards.
    if (kind == "fabric_shm") options.provider = "shm";
    options.basic_registration = kind == "fabric_basic";
    if (kind == "shm_single" || kind == "shm_threads") options.single_copy = LinkOptions::SingleCopy::always;
    if (kind.ends_with("_threads")) options.threads = threads = 3;
    lends = kind == "tcp_lending";
    link = kind == "reordering" ? std::make_unique<ReorderingLink>(++seed)
                                : link_type(kind.substr(0, kind.find('_'))).create();
    address = link->listen(options);
  }

  std::unique_ptr<Link> link;
  Address address;
  size_t threads = 1;
  bool lends = false;  // whether sends may lend their pages
};

enum class Rdma { included, excluded };

// The parameters of a suite that runs on the rows of the table of links, and on further `kinds`.
inline auto every_link_and(std::vector<const char*> kinds, Rdma rdma = Rdma::included) {
  for (const LinkType& type : link_types()) {
    if (!type.is_rdma || rdma == Rdma::included) kinds.push_back(type.name);
  }
  return testing::ValuesIn(kinds);
}

inline const auto kNamedAfterLink = [](const auto& test) { return std::string(test.param); };

using Data = std::vector<std::byte>;

inline Data random_bytes(size_t size, unsigned seed) {
  Data data(size);
  for (size_t at = 0; at < size; at += 8) {
    const uint64_t word = mix(seed, at);
    std::memcpy(&data[at], &word, std::min<size_t>(8, size - at));
  }
  return data;
}

}  // namespace shoal
