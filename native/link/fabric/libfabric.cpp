// Implements domain.h on libfabric, which is loaded at run time so that one wheel serves hosts without it.
#include "base/error.h"
#include "link/fabric/domain.h"

#if !__has_include(<rdma/fabric.h>)

std::unique_ptr<shoal::fabric::Domain> shoal::fabric::Domain::open(const LinkOptions&) {
  throw Error(Fault::usage,
              "the fabric link is missing, as Shoal was built without libfabric's headers; install them "
              "(libfabric-dev), then install Shoal again");
}

#else

#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <signal.h>

#include "link/tcp/ip.h"

namespace shoal::fabric {
namespace {

constexpr int kBasicRegistration = 1;  // FI_MR_BASIC, which newer headers warn of
// FI_OPT_MAX_MSG_SIZE and FI_OPT_MAX_RMA_SIZE, which older headers lack.
constexpr int kMaxSendOption = 12, kMaxAccessOption = 14;

// libfabric takes these only from the environment, once, for the whole process.
constexpr std::pair<const char*, const char*> kDefaultVariables[] = {
    // The verbs provider's cache registers memory with all rights, and keeps it registered after fi_close().
    {"FI_MR_CACHE_MAX_COUNT", "0"},
    // Each rxm endpoint allocates its buffers by the thousand, and each peer has an endpoint.
    {"FI_OFI_RXM_BUFFER_SIZE", "1024"},
    {"FI_OFI_RXM_MSG_RX_SIZE", "128"},
};

// The few functions that must be looked up. libfabric's other calls are inline, and go through its objects.
struct Library {
  Library() {
    for (const auto& [name, value] : kDefaultVariables) setenv(name, value, /*overwrite=*/0);
    // Some providers' libraries install signal handlers as they load, so the application's are restored.
    constexpr int kSignals[] = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
    struct sigaction handlers[NSIG] = {};
    for (int number : kSignals) sigaction(number, nullptr, &handlers[number]);
    handle = dlopen("libfabric.so.1", RTLD_NOW | RTLD_NODELETE);
    for (int number : kSignals) sigaction(number, &handlers[number], nullptr);
    if (!handle) {
      throw Error(Fault::usage, "the fabric link needs libfabric (", dlerror(),
                  "); install it, or add its folder to LD_LIBRARY_PATH");
    }
    find(version, "fi_version");
    find(get_info, "fi_getinfo");
    find(copy_info, "fi_dupinfo");
    find(free_info, "fi_freeinfo");
    find(open_fabric, "fi_fabric");
    find(error_text, "fi_strerror");
  }

  template <class Function>
  void find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (!function) throw Error(Fault::system, "libfabric.so.1 has no ", name);
  }

  void* handle;
  decltype(&fi_version) version;
  decltype(&fi_getinfo) get_info;
  decltype(&fi_dupinfo) copy_info;
  decltype(&fi_freeinfo) free_info;
  decltype(&fi_fabric) open_fabric;
  decltype(&fi_strerror) error_text;
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

void check(ssize_t result, const char* attempt) {
  if (result >= 0) return;
  const char* advice = result == -FI_ENOMEM ? "; see that ulimit -l allows for it" : "";
  throw Error(Fault::system, "libfabric could not ", attempt, ": ", library().error_text(-result), advice);
}

struct Release {
  void operator()(fi_info* info) const { library().free_info(info); }
  void operator()(auto* object) const { fi_close(&object->fid); }
};
template <class T>
using Owned = std::unique_ptr<T, Release>;

template <class T>
Owned<T> make(const char* attempt, auto open) {
  T* object = nullptr;
  check(open(&object), attempt);
  return Owned<T>(object);
}

struct MemoryRegion final : Registration {
  Owned<fid_mr> handle;
};

void* descriptor_of(const Registration& registration) {
  return fi_mr_desc(static_cast<const MemoryRegion&>(registration).handle.get());
}

class OpenEndpoint final : public Endpoint {
 public:
  OpenEndpoint(fid_domain* domain, fi_info* info) {
    fi_cq_attr queue{.size = 2 * Domain::kMaxPosts, .format = FI_CQ_FORMAT_MSG};
    fi_av_attr table{.type = FI_AV_TABLE, .count = 8};
    queue_ = make<fid_cq>("open a queue", [&](auto out) { return fi_cq_open(domain, &queue, out, nullptr); });
    table_ = make<fid_av>("open a table", [&](auto out) { return fi_av_open(domain, &table, out, nullptr); });
    endpoint_ =
        make<fid_ep>("open an endpoint", [&](auto out) { return fi_endpoint(domain, info, out, nullptr); });
    check(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a queue");
    check(fi_ep_bind(endpoint_.get(), &table_->fid, 0), "bind a table");
    check(fi_enable(endpoint_.get()), "enable an endpoint");
    // The provider's attributes give only the largest limit of any kind of operation.
    max_send_size_ = option(kMaxSendOption).value_or(info->ep_attr->max_msg_size);
    max_access_size_ = option(kMaxAccessOption).value_or(info->ep_attr->max_msg_size);
    // rxm starts this option at the size of its buffers, which it reports nowhere else.
    if (std::string_view(info->fabric_attr->prov_name).ends_with("ofi_rxm"))
      rxm_buffer_size_ = option(FI_OPT_MIN_MULTI_RECV).value_or(0);
  }

  size_t max_send_size() const override { return max_send_size_; }
  size_t max_access_size() const override { return max_access_size_; }
  size_t rxm_buffer_size() const override { return rxm_buffer_size_; }

  std::string name() const override {
    char name[256];
    size_t size = sizeof name;
    check(fi_getname(&endpoint_->fid, name, &size), "name an endpoint");
    return {name, size};
  }

  void set_peer(const std::string& name) override {
    const int count = fi_av_insert(table_.get(), name.c_str(), 1, &peer_, 0, nullptr);
    check(count == 0 ? -FI_EINVAL : count, "take the peer's address");
  }

  bool send(Bytes memory, const Registration& local, Operation& operation) override {
    return posted(
        fi_send(endpoint_.get(), memory.data(), memory.size(), descriptor_of(local), peer_, &operation),
        "send", operation);
  }

  bool receive(Bytes memory, const Registration& local, Operation& operation) override {
    return posted(fi_recv(endpoint_.get(), memory.data(), memory.size(), descriptor_of(local), FI_ADDR_UNSPEC,
                          &operation),
                  "receive", operation);
  }

  bool access(bool is_write, Bytes memory, const Registration& local, OneSided::Target remote,
              Operation& operation) override {
    const iovec part{memory.data(), memory.size()};
    const fi_rma_iov target{remote.position, memory.size(), remote.key};
    void* descriptor = descriptor_of(local);
    const fi_msg_rma message{&part, &descriptor, 1, peer_, &target, 1, &operation, 0};
    return is_write ? posted(fi_writemsg(endpoint_.get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE),
                             "write", operation)
                    : posted(fi_readmsg(endpoint_.get(), &message, FI_COMPLETION), "read", operation);
  }

  bool poll() override {
    fi_cq_msg_entry entries[64];
    const ssize_t count = fi_cq_read(queue_.get(), entries, std::size(entries));
    if (count == -FI_EAGAIN) return false;
    if (count == -FI_EAVAIL) {
      // A newer library may know a longer entry.
      struct {
        fi_cq_err_entry entry;
        char spare[64];
      } failure{};
      fi_cq_readerr(queue_.get(), &failure.entry, 0);
      check(failure.entry.err ? -std::abs(failure.entry.err) : -FI_EOTHER, "finish an operation");
    }
    check(count, "read its queue");
    for (const fi_cq_msg_entry& entry : std::span(entries, count)) {
      auto& operation = *static_cast<Operation*>(entry.op_context);
      operation.is_pending = false;
      operation.received = entry.len;
    }
    return count > 0;
  }

 private:
  std::optional<size_t> option(int name) const {
    size_t value = 0, size = sizeof value;
    if (fi_getopt(&endpoint_->fid, FI_OPT_ENDPOINT, name, &value, &size) != 0 || value == 0) return {};
    return value;
  }

  static bool posted(ssize_t result, const char* attempt, Operation& operation) {
    if (result == -FI_EAGAIN) return false;
    check(result, attempt);
    return operation.is_pending = true;
  }

  Owned<fid_cq> queue_;
  Owned<fid_av> table_;
  Owned<fid_ep> endpoint_;
  fi_addr_t peer_ = FI_ADDR_UNSPEC;
  size_t max_send_size_, max_access_size_, rxm_buffer_size_ = 0;
};

bool has_ip(const fi_info& info, const Address& wanted) {
  const bool is_ip = info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
                     info.addr_format == FI_SOCKADDR_IN6;
  if (!is_ip || !info.src_addr) return false;
  const Address own = address_of(*static_cast<const sockaddr*>(info.src_addr));
  return own.family == wanted.family && own.ip == wanted.ip;
}

// efa-direct sends only one packet at a time. Its card is listed again under the fabric "efa", which has no
// such limit.
bool is_usable(const fi_info& info) { return std::string_view(info.fabric_attr->name) != "efa-direct"; }

Owned<fi_info> choose(const LinkOptions& options) {
  const Owned<fi_info> hints(library().copy_info(nullptr));
  hints->caps = FI_MSG | FI_RMA;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->size = hints->rx_attr->size = Domain::kMaxPosts;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  if (options.basic_registration) hints->domain_attr->mr_mode = kBasicRegistration;
  if (!options.provider.empty()) hints->fabric_attr->prov_name = strdup(options.provider.c_str());
  // Providers keep newer features, such as EFA's RDMA, from a caller that asks for an old version.
  const uint32_t version =
      std::min<uint32_t>(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), library().version());
  fi_info* found = nullptr;
  if (library().get_info(version, nullptr, nullptr, 0, hints.get(), &found) != 0) found = nullptr;
  const Owned<fi_info> all(found);
  while (found && !is_usable(*found)) found = found->next;
  if (!found) {
    const char* wanted = std::getenv("FI_PROVIDER");
    throw Error(Fault::usage, "libfabric has no provider with reliable messages and RMA",
                wanted ? std::string(" under FI_PROVIDER=") + wanted : "",
                "; fi_info -t FI_EP_RDM lists those of this host");
  }
  const Address wanted = parse_ip(options.ips.at(0));
  const std::string_view provider = found->fabric_attr->prov_name;
  for (const fi_info* info = found; info; info = info->next) {
    if (info->fabric_attr->prov_name == provider && is_usable(*info) && has_ip(*info, wanted))
      return Owned<fi_info>(library().copy_info(info));
  }
  return Owned<fi_info>(library().copy_info(found));
}

class OpenDomain final : public Domain {
 public:
  explicit OpenDomain(const LinkOptions& options) : info_(choose(options)) {
    fabric_ = make<fid_fabric>(
        "open its fabric", [&](auto out) { return library().open_fabric(info_->fabric_attr, out, nullptr); });
    domain_ = make<fid_domain>("open its device",
                               [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  }

  std::string provider() const override { return info_->fabric_attr->prov_name; }
  std::string device() const override { return info_->domain_attr->name; }

  std::unique_ptr<Registration> register_memory(Bytes memory, Writers writers) override {
    return pin(memory, FI_WRITE | FI_REMOTE_READ | (writers >= Writers::owner ? FI_READ : 0) |
                           (writers == Writers::peers ? FI_REMOTE_WRITE : 0));
  }

  std::unique_ptr<Registration> register_buffer(Bytes memory) override {
    return pin(memory, FI_SEND | FI_RECV);
  }

  std::unique_ptr<Endpoint> open_endpoint() override {
    return std::make_unique<OpenEndpoint>(domain_.get(), info_.get());
  }

 private:
  std::unique_ptr<Registration> pin(Bytes memory, uint64_t rights) {
    // A provider that chooses keys ignores this one.
    const size_t key_size = info_->domain_attr->mr_key_size;
    const uint64_t key = random_secret()[0] >> (key_size > 0 && key_size < 8 ? 64 - 8 * key_size : 1);
    auto region = std::make_unique<MemoryRegion>();
    region->handle = make<fid_mr>("register memory", [&](auto out) {
      return fi_mr_reg(domain_.get(), memory.data(), memory.size(), rights, 0, key, 0, out, nullptr);
    });
    region->key = fi_mr_key(region->handle.get());
    if (info_->domain_attr->mr_mode & (FI_MR_VIRT_ADDR | kBasicRegistration))
      region->start = reinterpret_cast<uintptr_t>(memory.data());
    return region;
  }

  const Owned<fi_info> info_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
};

}  // namespace

std::unique_ptr<Domain> Domain::open(const LinkOptions& options) {
  return std::make_unique<OpenDomain>(options);
}

}  // namespace shoal::fabric

#endif
