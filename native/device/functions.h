// The table of the driver's functions that Shoal calls. The core includes no vendor's header, so
// tests/device/signatures.cpp compares this table with the real ones.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoal::device {

using Address = uint64_t;
using Handle = void*;  // of a context, stream, event, module or function
struct IpcHandle {
  char bytes[64];
};

}  // namespace shoal::device

// A row has Shoal's name, CUDA's name and its version suffix, HIP's name, and the parameters.
// clang-format off
#define SHOAL_DRIVER_FUNCTIONS(BOTH, CUDA, HIP) \
  BOTH(init, cuInit, , hipInit, (unsigned)) \
  BOTH(error_text, cuGetErrorString, , hipDrvGetErrorString, (int, const char**)) \
  BOTH(capture_mode, cuThreadExchangeStreamCaptureMode, , hipThreadExchangeStreamCaptureMode, (int*)) \
  CUDA(get_device, cuDeviceGet, , (int*, int)) \
  CUDA(retain_context, cuDevicePrimaryCtxRetain, , (Handle*, int)) \
  CUDA(push_context, cuCtxPushCurrent, _v2, (Handle)) \
  CUDA(pop_context, cuCtxPopCurrent, _v2, (Handle*)) \
  HIP(current_device, hipGetDevice, (int*)) \
  HIP(set_device, hipSetDevice, (int)) \
  CUDA(allocate, cuMemAlloc, _v2, (Address*, size_t)) \
  HIP(allocate_with_flags, hipExtMallocWithFlags, (Address*, size_t, unsigned)) \
  BOTH(free, cuMemFree, _v2, hipFree, (Address)) \
  BOTH(pointer_attribute, cuPointerGetAttribute, , hipPointerGetAttribute, (void*, int, Address)) \
  BOTH(address_range, cuMemGetAddressRange, _v2, hipMemGetAddressRange, (Address*, size_t*, Address)) \
  BOTH(fill, cuMemsetD8Async, , hipMemsetD8Async, (Address, unsigned char, size_t, Handle)) \
  CUDA(copy, cuMemcpyAsync, , (Address, Address, size_t, Handle)) \
  HIP(copy_of_kind, hipMemcpyAsync, (Address, Address, size_t, int, Handle)) \
  BOTH(export_memory, cuIpcGetMemHandle, , hipIpcGetMemHandle, (IpcHandle*, Address)) \
  BOTH(open_memory, cuIpcOpenMemHandle, _v2, hipIpcOpenMemHandle, (Address*, IpcHandle, unsigned)) \
  BOTH(close_memory, cuIpcCloseMemHandle, , hipIpcCloseMemHandle, (Address)) \
  BOTH(pin, cuMemHostRegister, _v2, hipHostRegister, (void*, size_t, unsigned)) \
  BOTH(unpin, cuMemHostUnregister, , hipHostUnregister, (void*)) \
  BOTH(pinned_address, cuMemHostGetDevicePointer, _v2, hipHostGetDevicePointer, (Address*, void*, unsigned)) \
  BOTH(create_stream, cuStreamCreate, , hipStreamCreateWithFlags, (Handle*, unsigned)) \
  BOTH(destroy_stream, cuStreamDestroy, _v2, hipStreamDestroy, (Handle)) \
  BOTH(synchronize_stream, cuStreamSynchronize, , hipStreamSynchronize, (Handle)) \
  BOTH(is_capturing, cuStreamIsCapturing, , hipStreamIsCapturing, (Handle, int*)) \
  BOTH(wait_for_event, cuStreamWaitEvent, , hipStreamWaitEvent, (Handle, Handle, unsigned)) \
  BOTH(create_event, cuEventCreate, , hipEventCreateWithFlags, (Handle*, unsigned)) \
  BOTH(destroy_event, cuEventDestroy, _v2, hipEventDestroy, (Handle)) \
  BOTH(record_event, cuEventRecord, , hipEventRecord, (Handle, Handle)) \
  BOTH(query_event, cuEventQuery, , hipEventQuery, (Handle)) \
  BOTH(load_module, cuModuleLoadData, , hipModuleLoadData, (Handle*, const void*)) \
  BOTH(find_function, cuModuleGetFunction, , hipModuleGetFunction, (Handle*, Handle, const char*)) \
  BOTH(launch, cuLaunchKernel, , hipModuleLaunchKernel, \
       (Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**))

// A row has Shoal's name, the value, and CUDA's and HIP's names for it.
#define SHOAL_DRIVER_CONSTANTS(ROW) \
  ROW(kOutOfMemory, 2, CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory) \
  ROW(kNotReady, 600, CUDA_ERROR_NOT_READY, hipErrorNotReady) \
  ROW(kRelaxedCapture, 2, CU_STREAM_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed) \
  ROW(kBufferId, 7, CU_POINTER_ATTRIBUTE_BUFFER_ID, HIP_POINTER_ATTRIBUTE_BUFFER_ID) \
  ROW(kOrdinal, 9, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL) \
  ROW(kEnablePeerAccess, 1, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess) \
  ROW(kPortable, 1, CU_MEMHOSTREGISTER_PORTABLE, hipHostRegisterPortable) \
  ROW(kMapped, 2, CU_MEMHOSTREGISTER_DEVICEMAP, hipHostRegisterMapped) \
  ROW(kNonBlocking, 1, CU_STREAM_NON_BLOCKING, hipStreamNonBlocking) \
  ROW(kNoTiming, 2, CU_EVENT_DISABLE_TIMING, hipEventDisableTiming)
// clang-format on

namespace shoal::device {

#define SHOAL_ROW(name, value, cuda, hip) constexpr int name = value;
SHOAL_DRIVER_CONSTANTS(SHOAL_ROW)
#undef SHOAL_ROW
constexpr int kHipUncached = 3, kHipAnyKind = 4;

}  // namespace shoal::device
