// Version 10 of NCCL's network plugin interface, for NCCL 2.27 to 2.32 and RCCL. NCCL ships no header for it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoal::nccl {

enum Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kInternalError = 3,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kRemoteError = 6
};
enum LogLevel : int { kWarn = 2, kInfo = 3 };

constexpr unsigned long kLogNet = 16, kLogAll = ~0ul;
constexpr size_t kHandleSize = 128;
constexpr int kHostMemory = 1;
// irecv finds this in `*request` under the LL and LL128 protocols, where the GPU polls the buffer for flags.
constexpr uintptr_t kOptionalCompletion = 1;

using Logger = void (*)(LogLevel level, unsigned long flags, const char* file, int line, const char* format,
                        ...);

struct Properties {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int pointer_kinds;
  int registration_is_global;
  int force_flush;
  int megabits;
  int port;
  float latency_us;
  int max_comms;
  int max_grouped_receives;
  int device_type;
  int device_version;
  struct {
    int count;
    int devices[4];
  } fused;
  size_t max_p2p_bytes;
  size_t max_collective_bytes;
};
static_assert(offsetof(Properties, megabits) == 36 && offsetof(Properties, fused) == 64);
static_assert(offsetof(Properties, max_p2p_bytes) == 88 && sizeof(Properties) == 104);

struct Plugin {
  const char* name;
  Result (*init)(Logger logger, void* profiler);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, Properties* properties);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* config, void* handle, void** comm, void** device_comm);
  Result (*accept)(void* listener, void** comm, void** device_comm);
  Result (*register_memory)(void* comm, void* data, size_t size, int kind, void** registration);
  void* register_dma_buffer;
  Result (*deregister_memory)(void* comm, void* registration);
  Result (*isend)(void* comm, void* data, size_t size, int tag, void* registration, void* profiler,
                  void** request);
  Result (*irecv)(void* comm, int count, void** data, size_t* sizes, int* tags, void** registrations,
                  void** profilers, void** request);
  Result (*iflush)(void* comm, int count, void** data, int* sizes, void** registrations, void** request);
  Result (*test)(void* request, int* done, int* sizes);
  Result (*close_send)(void* comm);
  Result (*close_receive)(void* comm);
  Result (*close_listen)(void* listener);
  void* get_device_registration;
  void* irecv_consumed;
  void* make_fused_device;
};
static_assert(offsetof(Plugin, isend) == 80 && offsetof(Plugin, test) == 104 && sizeof(Plugin) == 160);

}  // namespace shoal::nccl
