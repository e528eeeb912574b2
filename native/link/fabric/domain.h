// The part of libfabric that the fabric link uses, as an interface that needs no libfabric headers.
#pragma once

#include "link/link.h"

namespace shoal::fabric {

// One posted operation. Its owner keeps it in place until it has completed, or the endpoint is closed.
struct Operation {
  void* scratch[8];  // the provider's, under FI_CONTEXT2
  bool is_pending = false;
  size_t received = 0;
};

// A reliable-datagram endpoint that talks to one other endpoint. Only closing it cancels an operation.
class Endpoint {
 public:
  virtual ~Endpoint() = default;
  virtual std::string name() const = 0;
  virtual void set_peer(const std::string& name) = 0;
  // The most bytes that one send, and one read or write, may move.
  virtual size_t max_send_size() const = 0;
  virtual size_t max_access_size() const = 0;
  // The size of the rxm provider's buffers, on which peers must agree. It is 0 with other providers.
  virtual size_t rxm_buffer_size() const = 0;

  // These three return false if they must be tried again after poll(). All four throw if the endpoint fails.
  virtual bool send(Bytes memory, const Registration& local, Operation& operation) = 0;
  virtual bool receive(Bytes memory, const Registration& local, Operation& operation) = 0;
  virtual bool access(bool is_write, Bytes memory, const Registration& local, OneSided::Target remote,
                      Operation& operation) = 0;
  // Marks the operations that have completed, and says whether there were any.
  virtual bool poll() = 0;
};

class Domain {
 public:
  static constexpr size_t kMaxPosts = 128;  // in each direction of an endpoint

  // Loads libfabric. Throws if it is missing, or has no provider that fits.
  static std::unique_ptr<Domain> open(const LinkOptions& options);

  virtual ~Domain() = default;
  virtual std::string provider() const = 0;
  virtual std::string device() const = 0;
  virtual std::unique_ptr<Registration> register_memory(Bytes memory, Writers writers) = 0;
  // Registers a buffer for sends and receives, which no peer can read or write.
  virtual std::unique_ptr<Registration> register_buffer(Bytes memory) = 0;
  virtual std::unique_ptr<Endpoint> open_endpoint() = 0;
};

}  // namespace shoal::fabric
