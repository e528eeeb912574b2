// The table of functions that NCCL loads. The plugin offers one device, for host memory.
#include <climits>
#include <cstring>

#include "base/error.h"
#include "nccl/net_v10.h"
#include "nccl/network.h"

namespace shoal::nccl {
namespace {

static_assert(sizeof(Handle) <= kHandleSize);

std::mutex setup;
Logger logger = nullptr;
Settings* settings = nullptr;
Network* network = nullptr;

void log(LogLevel level, const std::string& text) {
  if (logger) logger(level, level == kWarn ? kLogAll : kLogNet, "shoal", 0, "NET/Shoal : %s", text.c_str());
}

Result guarded(auto work) {
  try {
    work();
    return kSuccess;
  } catch (const std::exception& problem) {
    log(kWarn, problem.what());
    const auto* error = dynamic_cast<const Error*>(&problem);
    if (!error) return kInternalError;
    return error->fault() == Fault::peer    ? kRemoteError
           : error->fault() == Fault::usage ? kInvalidUsage
                                            : kSystemError;
  }
}

Result init(Logger given, void*) {
  std::lock_guard lock(setup);
  logger = given;
  return guarded([] {
    if (network) return;
    settings = new Settings(Settings::read());
    network = new Network(*settings);
    const std::string device = network->describe().empty() ? "on " + settings->names : network->describe();
    log(kInfo, settings->link->nccl_label + (" " + device) + " (" + settings->options.ips[0] + ")");
    // This goes to stderr, because NCCL shows its warnings only under NCCL_DEBUG.
    if (!settings->link->is_rdma && has_rdma_devices()) {
      std::fputs(
          "shoal: NCCL runs over UDP, though this host has RDMA devices; it may be faster without "
          "NCCL_NET_PLUGIN, or with SHOAL_TRANSPORT=fabric\n",
          stderr);
    }
  });
}

Result get_properties(int device, Properties* properties) {
  if (device != 0) return kInvalidArgument;
  *properties = {.name = settings->names.c_str(),
                 .pointer_kinds = kHostMemory,
                 .megabits = settings->megabits,
                 .max_comms = 65'536,
                 .max_grouped_receives = 1,
                 .fused = {1, {device}},
                 .max_p2p_bytes = INT_MAX,  // `test` reports sizes as int
                 .max_collective_bytes = INT_MAX};
  return kSuccess;
}

Result listen(int, void* out, void** listener) {
  return guarded([&] {
    Handle handle;
    *listener = network->listen(handle);
    std::memcpy(out, &handle, sizeof handle);
  });
}

Result connect(int, void*, void* given, void** comm, void**) {
  Handle handle;
  std::memcpy(&handle, given, sizeof handle);
  return guarded([&] { *comm = network->connect(handle); });
}

Result post(void* comm, void* data, size_t size, Request::Kind kind, void** request) {
  return guarded([&] {
    *request = network->post(*static_cast<Comm*>(comm), {static_cast<std::byte*>(data), size}, kind);
  });
}

Result irecv(void* comm, int count, void** data, size_t* sizes, int*, void**, void**, void** request) {
  if (count != 1) return kInvalidArgument;
  const bool may_be_polled =
      reinterpret_cast<uintptr_t>(*request) == kOptionalCompletion || !settings->marks_polled_receives;
  return post(comm, *data, *sizes, may_be_polled ? Request::Kind::polled_receive : Request::Kind::receive,
              request);
}

Result test(void* request, int* done, int* size) {
  *done = 0;
  return guarded([&] {
    const std::optional<size_t> moved = network->test(*static_cast<Request*>(request));
    *done = moved.has_value();
    if (moved && size) *size = *moved;
  });
}

Result close_comm(void* comm) {
  return guarded([&] { comm ? network->close(static_cast<Comm*>(comm)) : void(); });
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] uint64_t shoal_nccl_bytes_sent() {
  return network ? network->bytes_sent() : 0;
}

[[gnu::visibility("default")]] Plugin ncclNetPlugin_v10 = {
    .name = "Shoal",
    .init = init,
    .devices = [](int* count) { return *count = 1, kSuccess; },
    .get_properties = get_properties,
    .listen = listen,
    .connect = connect,
    .accept =
        [](void* listener, void** comm, void**) {
          return guarded([&] { *comm = network->accept(*static_cast<Listener*>(listener)); });
        },
    .register_memory =
        [](void*, void*, size_t, int kind, void** registration) {
          return *registration = nullptr, kind == kHostMemory ? kSuccess : kInternalError;
        },
    .deregister_memory = [](void*, void*) { return kSuccess; },
    .isend = [](void* comm, void* data, size_t size, int, void*, void*,
                void** request) { return post(comm, data, size, Request::Kind::send, request); },
    .irecv = irecv,
    .iflush = [](void*, int, void**, int*, void**, void** request) { return *request = nullptr, kSuccess; },
    .test = test,
    .close_send = close_comm,
    .close_receive = close_comm,
    .close_listen =
        [](void* listener) {
          return guarded([&] { listener ? network->close(static_cast<Listener*>(listener)) : void(); });
        },
};
}

}  // namespace shoal::nccl
