// The part of libfabric that the link uses, free of its headers.
#pragma once

#include "link/link.h"

namespace shoal::fabric {

// One post. Its owner keeps it in place until it has completed, or the endpoint is closed.
struct Operation {
  void* scratch[8];  // the provider's, under FI_CONTEXT2
  bool is_pending = false;
  size_t received = 0;
};

// A reliable-datagram endpoint that talks to one other. Closing it is the only way to take back a post.
class Endpoint {
 public:
  virtual ~Endpoint() = default;
  virtual std::string name() const = 0;
  virtual void aim_at(const std::string& name) = 0;

  // Each is false if it must be tried again after poll(). They and poll() throw if the endpoint has failed.
  virtual bool send(Bytes memory, const Registration& local, Operation& operation) = 0;
  virtual bool receive(Bytes memory, const Registration& local, Operation& operation) = 0;
  virtual bool access(bool writing, Bytes memory, const Registration& local, OneSided::Target remote,
                      Operation& operation) = 0;
  // Marks the operations that have completed, and says whether there were any.
  virtual bool poll() = 0;
};

struct DomainOptions {
  std::string ip;        // picks among the interfaces of a provider that has IP addresses
  std::string provider;  // empty for libfabric's first choice, which FI_PROVIDER steers
  // Asks for the provider's own keys and for virtual addresses, as RDMA cards do unasked.
  bool basic_registration = false;
};

class Domain {
 public:
  static constexpr size_t kMaxPosts = 128;  // of each direction of an endpoint

  // Loads libfabric. Throws if it is missing, or has no provider that fits.
  static std::unique_ptr<Domain> open(const DomainOptions& options);

  virtual ~Domain() = default;
  virtual std::string provider() const = 0;
  virtual std::string device() const = 0;
  virtual size_t largest_access() const = 0;
  virtual std::unique_ptr<Registration> register_memory(Bytes memory, Writers writers) = 0;
  // For messages: no peer can reach it.
  virtual std::unique_ptr<Registration> register_buffer(Bytes memory) = 0;
  virtual std::unique_ptr<Endpoint> open_endpoint() = 0;
};

}  // namespace shoal::fabric
