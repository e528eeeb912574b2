// Stands in for network cards. It wraps the real libfabric, and the environment says what it adds:
//   MOCK_VERSION   the library's minor version
//   MOCK_EFA       lists efa-direct first, which fails to open
//   MOCK_MAX_SIZE  the endpoints' limit on sends, reads and writes, which only fi_getopt() tells
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <cstdlib>
#include <cstring>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen(REAL_LIBRARY, RTLD_NOW), #name))

// What fi_getinfo() was called with.
uint32_t asked_version;
char cache_count[32];

namespace {

size_t max_size() { return std::atol(std::getenv("MOCK_MAX_SIZE")); }

// Points `table` to a copy that may be changed.
template <class Table>
Table& replace(Table*& table, Table& original) {
  static Table copy;
  copy = original = *table;
  return *(table = &copy);
}

fi_ops_fabric real_fabric;
fi_ops_domain real_domain;
fi_ops_ep real_endpoint;
fi_ops_msg real_messages;
fi_ops_rma real_rma;

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** out, void* context) {
  if (const int error = real_domain.endpoint(domain, info, out, context)) return error;
  replace((*out)->ops, real_endpoint).getopt = [](fid_t, int level, int name, void* value, size_t*) {
    // These are FI_OPT_MAX_MSG_SIZE and FI_OPT_MAX_RMA_SIZE.
    if (level != FI_OPT_ENDPOINT || (name != 12 && name != 14)) return -FI_ENOPROTOOPT;
    *static_cast<size_t*>(value) = max_size();
    return 0;
  };
  replace((*out)->msg, real_messages).send = [](fid_ep* endpoint, const void* data, size_t size,
                                                auto... rest) -> ssize_t {
    return size > max_size() ? -FI_EMSGSIZE : real_messages.send(endpoint, data, size, rest...);
  };
  replace((*out)->rma, real_rma).readmsg = [](fid_ep* endpoint, const fi_msg_rma* message,
                                              uint64_t flags) -> ssize_t {
    return message->msg_iov->iov_len > max_size() ? -FI_EMSGSIZE : real_rma.readmsg(endpoint, message, flags);
  };
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** out, void* context) {
  if (const int error = real_fabric.domain(fabric, info, out, context)) return error;
  replace((*out)->ops, real_domain).endpoint = open_endpoint;
  return 0;
}

}  // namespace

uint32_t fi_version() {
  const char* minor = std::getenv("MOCK_VERSION");
  return minor ? FI_VERSION(1, std::atoi(minor)) : FI_VERSION(99, 0);
}

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, const fi_info* hints,
               fi_info** out) {
  asked_version = version;
  if (const char* count = std::getenv("FI_MR_CACHE_MAX_COUNT"))
    std::strncpy(cache_count, count, sizeof cache_count - 1);
  if (const int error = REAL(fi_getinfo)(version, node, service, flags, hints, out)) return error;
  if (!std::getenv("MOCK_EFA")) return 0;
  for (fi_info *real = *out, *first = *out; real; real = real->next) {
    fi_info* direct = fi_dupinfo(real);
    std::free(direct->fabric_attr->name);
    direct->fabric_attr->name = strdup("efa-direct");
    direct->next = first;
    *out = first = direct;
  }
  return 0;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** out, void* context) {
  if (std::strcmp(attributes->name, "efa-direct") == 0) return -FI_EMSGSIZE;
  if (const int error = REAL(fi_fabric)(attributes, out, context)) return error;
  if (std::getenv("MOCK_MAX_SIZE")) replace((*out)->ops, real_fabric).domain = open_domain;
  return 0;
}

fi_info* fi_dupinfo(const fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { REAL(fi_freeinfo)(info); }
const char* fi_strerror(int error) { return REAL(fi_strerror)(error); }
