// A stand-in for libcuda.so.1 and for HIP's library. It has two devices. Their memory is memfds
// that the host cannot touch at the device's addresses, and each stream is a thread that runs its work late.
// It refuses what the real driver refuses, and counts as a *violation* what the real one leaves undefined.
// It includes the real header, so the compiler checks its signatures. tests/support/fake_gpu.py controls it.
#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

using Work = std::function<void()>;
using Lock = std::unique_lock<std::recursive_mutex>;

struct CUstream_st {
  std::deque<Work> queue;  // The first is running.
  std::shared_ptr<std::vector<Work>> graph;
  bool has_thread = false;
};

struct CUevent_st {
  std::shared_ptr<bool> is_done = std::make_shared<bool>(true);
  std::shared_ptr<std::vector<Work>> graph;  // in which it was recorded
};

namespace {

struct Allocation {
  enum Kind { own, unshareable, imported, pinned } kind;
  size_t size;
  std::byte* bytes;
  int device = 0, file = -1;
  uint64_t id = 0;
};

struct IpcHandle {
  pid_t pid;
  int file, device;
  uint64_t size, id;
};

struct State {
  std::recursive_mutex mutex;
  std::condition_variable_any changed;
  std::map<CUdeviceptr, Allocation> allocations;
  std::map<std::string, int64_t> numbers{{"free bytes", int64_t{1} << 32}, {"delay us", 200}};
  std::vector<std::shared_ptr<std::vector<Work>>> graphs;
  std::vector<CUstream> capturing;
  CUstream_st default_stream;
  void (*run_kernel)(const char* image, unsigned programs, const uint64_t* parameters) = nullptr;
  uint64_t next_id = 1;
}& state = *new State;

thread_local std::vector<int> contexts;

int64_t& number(const char* name) { return state.numbers[name]; }

#define ENTER                                              \
  Lock lock(state.mutex);                                  \
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT; \
  if (number("has crashed")) return CUDA_ERROR_LAUNCH_FAILED

CUresult violation() { return ++number("violations"), CUDA_ERROR_INVALID_VALUE; }

std::pair<const CUdeviceptr, Allocation>* find(CUdeviceptr address) {
  auto after = state.allocations.upper_bound(address);
  if (after == state.allocations.begin()) return nullptr;
  auto& found = *--after;
  return address < found.first + found.second.size ? &found : nullptr;
}

// Any other address is taken for ordinary host memory.
std::byte* translate(CUdeviceptr address) {
  const auto* found = find(address);
  return found ? found->second.bytes + (address - found->first) : reinterpret_cast<std::byte*>(address);
}

bool fits(CUdeviceptr address, size_t size) {
  const auto* found = find(address);
  return !found || address + size <= found->first + found->second.size;
}

CUdeviceptr map_file(Allocation allocation) {
  void* bytes = mmap(nullptr, allocation.size, PROT_READ | PROT_WRITE, MAP_SHARED, allocation.file, 0);
  allocation.bytes = static_cast<std::byte*>(bytes);
  const auto address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, allocation.size + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  state.allocations.emplace(address, allocation);
  return address;
}

// The device's addresses are never used again, so that a late access crashes.
CUresult unmap_file(CUdeviceptr address, bool is_import) {
  const auto found = state.allocations.find(address);
  if (found == state.allocations.end() || (found->second.kind == Allocation::imported) != is_import)
    return violation();
  // An importer holds a shared lock for as long as it has the memory open.
  if (!is_import && flock(found->second.file, LOCK_EX | LOCK_NB) != 0) violation();
  if (!is_import) number("free bytes") += found->second.size;
  munmap(found->second.bytes, found->second.size);
  close(found->second.file);
  state.allocations.erase(found);
  return CUDA_SUCCESS;
}

CUresult allocate(CUdeviceptr* address, size_t size, int device, Allocation::Kind kind) {
  if (static_cast<int64_t>(size) > number("free bytes")) return CUDA_ERROR_OUT_OF_MEMORY;
  number("free bytes") -= size;
  const int file = memfd_create("fake-gpu", MFD_CLOEXEC);
  if (size == 0 || ftruncate(file, size) != 0) return CUDA_ERROR_INVALID_VALUE;
  *address = map_file({kind, size, nullptr, device, file, state.next_id++});
  std::memset(translate(*address), 0xab, std::min<size_t>(size, 1 << 20));
  return CUDA_SUCCESS;
}

CUstream_st& stream_of(CUstream stream) { return stream ? *stream : state.default_stream; }

// `work` runs without the lock.
void enqueue(CUstream handle, Work work) {
  CUstream_st& stream = stream_of(handle);
  if (stream.graph) return stream.graph->push_back(std::move(work));
  stream.queue.push_back(std::move(work));
  if (std::exchange(stream.has_thread, true)) return;
  ++number("busy streams");
  std::thread([&stream] {
    Lock lock(state.mutex);
    for (; !stream.queue.empty(); stream.queue.pop_front(), state.changed.notify_all()) {
      const Work next = stream.queue.front();
      lock.unlock();
      next();
      lock.lock();
    }
    stream.has_thread = false;
    --number("busy streams");
  }).detach();
}

void enqueue_late(CUstream stream, Work work) {
  enqueue(stream, [work, delay = std::chrono::microseconds(number("delay us"))] {
    std::this_thread::sleep_for(delay);
    Lock lock(state.mutex);
    work();
  });
}

}  // namespace

extern "C" {

// ---- The tests' controls

int64_t fake_get(const char* name) {
  Lock lock(state.mutex);
  const std::map<std::string, Allocation::Kind> kinds{
      {"allocations", Allocation::own}, {"imports", Allocation::imported}, {"pinned", Allocation::pinned}};
  if (!kinds.contains(name)) return number(name);
  int64_t count = 0;
  for (const auto& [address, allocation] : state.allocations) count += allocation.kind == kinds.at(name);
  return count;
}

void fake_set(const char* name, int64_t value) { Lock(state.mutex), number(name) = value; }
void fake_run_kernels_with(decltype(state.run_kernel) function) { state.run_kernel = function; }
void* fake_translate(CUdeviceptr address) { return Lock(state.mutex), translate(address); }

CUdeviceptr fake_allocate(size_t size, int device, bool is_shareable) {
  Lock lock(state.mutex);
  CUdeviceptr address = 0;
  allocate(&address, size, device, is_shareable ? Allocation::own : Allocation::unshareable);
  return address;
}

void fake_free(CUdeviceptr address) { Lock(state.mutex), unmap_file(address, /*is_import=*/false); }
CUstream fake_stream() { return new CUstream_st; }

void fake_synchronize(CUstream stream) {
  Lock lock(state.mutex);
  state.changed.wait(lock, [&] { return !stream_of(stream).has_thread; });
}

void fake_sleep(CUstream stream, int milliseconds) {
  Lock lock(state.mutex);
  enqueue(stream, [=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}

void fake_synchronize_all() {
  Lock lock(state.mutex);
  state.changed.wait(lock, [&] { return number("busy streams") == 0; });
}

// Queues the tests' own function in place of a kernel.
void fake_call(CUstream stream, const char* image) {
  Lock lock(state.mutex);
  enqueue(stream, [name = std::string(image)] { state.run_kernel(name.c_str(), 0, nullptr); });
}

CUevent fake_record(CUstream stream) {
  const CUevent event = new CUevent_st;
  contexts.push_back(0);
  cuEventRecord(event, stream);
  return contexts.pop_back(), event;
}

void fake_wait(CUstream stream, CUevent event) {
  contexts.push_back(0);
  cuStreamWaitEvent(stream, event, 0);
  contexts.pop_back();
}

void fake_begin_capture(CUstream stream) {
  Lock lock(state.mutex);
  stream_of(stream).graph = state.graphs.emplace_back(std::make_shared<std::vector<Work>>());
  state.capturing = {stream};
}

void fake_end_capture() {
  Lock lock(state.mutex);
  for (CUstream stream : std::exchange(state.capturing, {})) stream_of(stream).graph.reset();
}

void fake_replay(CUstream stream) {
  Lock lock(state.mutex);
  for (const Work& work : *state.graphs.back()) enqueue(stream, work);
}

// ---- Contexts

CUresult cuInit(unsigned) {
  return Lock(state.mutex), number("has no device") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY   ? "out of memory"
          : error == CUDA_ERROR_NO_DEVICE     ? "no CUDA-capable device is detected"
          : error == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure"
          : error == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
              ? "peer access is not supported between these two devices"
              : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static thread_local CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return std::swap(*mode, current), CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return *device = ordinal, ordinal == 0 || ordinal == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = reinterpret_cast<CUcontext>(intptr_t{device} + 1), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return contexts.push_back(reinterpret_cast<intptr_t>(context) - 1), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) { return contexts.pop_back(), CUDA_SUCCESS; }

// ---- Memory

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER;
  return allocate(address, size, contexts.back(), Allocation::own);
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER;
  return unmap_file(address, /*is_import=*/false);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  Lock lock(state.mutex);
  const auto* found = find(address);
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID)
    return *static_cast<uint64_t*>(value) = found->second.id, CUDA_SUCCESS;
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return violation();
  return *static_cast<int*>(value) = found->second.device, CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  ENTER;
  const auto* found = find(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  return *base = found->first, *size = found->second.size, CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  ENTER;
  const auto* found = find(address);
  if (!found || found->second.kind != Allocation::own) return CUDA_ERROR_INVALID_VALUE;
  const Allocation& allocation = found->second;
  const IpcHandle fields{getpid(), allocation.file, allocation.device, allocation.size, allocation.id};
  return std::memcpy(handle, &fields, sizeof fields), CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  ENTER;
  IpcHandle fields;
  std::memcpy(&fields, &handle, sizeof fields);
  if (fields.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (number("has no peer access") || (fields.device != contexts.back() && !flags))
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const uint64_t id = uint64_t(fields.pid) << 32 | fields.id;
  for (const auto& [base, allocation] : state.allocations) {
    if (allocation.id == id && allocation.device == contexts.back())
      return violation(), CUDA_ERROR_ALREADY_MAPPED;
  }
  const std::string path = "/proc/" + std::to_string(fields.pid) + "/fd/" + std::to_string(fields.file);
  // Some chipsets allow peer access and then drop the writes.
  const int file = number("drops peer writes") ? memfd_create("void", MFD_CLOEXEC)
                                               : open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0 || ftruncate(file, fields.size) != 0) return CUDA_ERROR_INVALID_HANDLE;
  flock(file, LOCK_SH);
  *address = map_file({Allocation::imported, fields.size, nullptr, contexts.back(), file, id});
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ENTER;
  return unmap_file(address, /*is_import=*/true);
}

CUresult cuMemHostRegister(void* host, size_t size, unsigned flags) {
  ENTER;
  const auto address = reinterpret_cast<CUdeviceptr>(host);
  if (find(address) || find(address + size - 1)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  if (!(flags & CU_MEMHOSTREGISTER_DEVICEMAP)) return violation();
  if (number("cannot pin")) return CUDA_ERROR_OUT_OF_MEMORY;
  state.allocations.emplace(address, Allocation{Allocation::pinned, size, static_cast<std::byte*>(host)});
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* host) {
  ENTER;
  return state.allocations.erase(reinterpret_cast<CUdeviceptr>(host)) ? CUDA_SUCCESS : violation();
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) {
  ENTER;
  *address = reinterpret_cast<CUdeviceptr>(host);
  return find(*address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// ---- Work

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER;
  if (!fits(to, size) || !fits(from, size) || !(find(to) || find(from))) return violation();
  ++number("copies");
  enqueue_late(stream, [=] {
    if (number("crashes")) return void(number("has crashed") = true);
    std::memcpy(translate(to), translate(from), size);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  ENTER;
  if (!find(to) || !fits(to, size)) return violation();
  return enqueue_late(stream, [=] { std::memset(translate(to), value, size); }), CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER;
  if (flags != CU_STREAM_NON_BLOCKING) return violation();  // It would wait for torch's default stream.
  return ++number("streams"), *stream = new CUstream_st, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER;
  if (stream->has_thread) return violation();
  return --number("streams"), delete stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER;
  if (stream_of(stream).graph) return violation(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++number("synchronizations");
  state.changed.wait(lock, [&] { return !stream_of(stream).has_thread; });
  return number("has crashed") ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER;
  *status = stream_of(stream).graph ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER;
  if (event->graph && !stream_of(stream).graph) {  // The stream joins the capture.
    stream_of(stream).graph = event->graph;
    state.capturing.push_back(stream);
  }
  if (event->graph != stream_of(stream).graph) return violation(), CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  if (event->graph) return CUDA_SUCCESS;  // A graph is replayed in the order of its capture.
  enqueue(stream, [is_done = event->is_done] {
    Lock inner(state.mutex);
    state.changed.wait(inner, [&] { return *is_done; });
  });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  ENTER;
  return ++number("events"), *event = new CUevent_st, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER;
  return --number("events"), delete event, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER;
  *event = {std::make_shared<bool>(false), stream_of(stream).graph};
  if (!event->graph) enqueue(stream, [is_done = event->is_done] { Lock(state.mutex), *is_done = true; });
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  ENTER;
  if (event->graph) return violation(), CUDA_ERROR_CAPTURED_EVENT;
  return *event->is_done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// An image is text that starts with the kernel's number of parameters.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER;
  return *module = reinterpret_cast<CUmodule>(strdup(static_cast<const char*>(image))), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  *function = reinterpret_cast<CUfunction>(module);
  return std::strstr(reinterpret_cast<const char*>(module), name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned programs, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** pointers, void**) {
  ENTER;
  if (programs == 0 || threads == 0 || threads > 1024) return violation();
  const char* image = reinterpret_cast<const char*>(function);
  std::vector<uint64_t> parameters(std::atoi(image));
  for (size_t index = 0; index < parameters.size(); ++index)
    parameters[index] = *static_cast<uint64_t*>(pointers[index]);
  ++number("launches");
  return enqueue(stream, [=] { state.run_kernel(image, programs, parameters.data()); }), CUDA_SUCCESS;
}

// ---- HIP's own functions. The linker gives the others their second names.

int hipGetDevice(int* device) { return *device = contexts.empty() ? 0 : contexts.back(), 0; }
int hipSetDevice(int device) {
  return device > 1 ? CUDA_ERROR_INVALID_DEVICE : (contexts = {device}, CUDA_SUCCESS);
}
int hipExtMallocWithFlags(CUdeviceptr* address, size_t size, unsigned) { return cuMemAlloc(address, size); }
int hipMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, int, CUstream stream) {
  return cuMemcpyAsync(to, from, size, stream);
}
}
