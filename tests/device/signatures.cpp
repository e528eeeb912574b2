// Compiles only if the core's table of driver functions agrees with a vendor's header.
#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#else
#include <cuda.h>
#endif

#include <string_view>
#include <type_traits>

#include "device/functions.h"

using namespace shoal::device;

// The core passes enums as ints, and opaque pointers as handles or addresses.
template <class Ours, class Theirs>
constexpr bool is_passed_alike() {
  using Pointee = std::remove_cv_t<std::remove_pointer_t<Ours>>;
  if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<Pointee>) {
    return std::is_pointer_v<Theirs> && is_passed_alike<Pointee, std::remove_pointer_t<Theirs>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
           !std::is_floating_point_v<Theirs>;
  }
}

template <class... Ours, class Result, class... Theirs>
constexpr bool agrees(int (*)(Ours...), Result (*)(Theirs...)) {
  return sizeof(Result) == sizeof(int) && (is_passed_alike<Ours, Theirs>() && ...);
}

#define EXPANDED(name) #name
#define NOTHING(...)
#define AGREES(function, parameters) static_assert(agrees(static_cast<int(*) parameters>(nullptr), function));

#ifdef __HIP_PLATFORM_AMD__
#define ONLY(name, hip, parameters) \
  AGREES(hip, parameters) static_assert(std::string_view(EXPANDED(hip)) == #hip);
#define BOTH(name, cuda, version, hip, parameters) ONLY(name, hip, parameters)
#define CONSTANT(name, value, cuda, hip) static_assert(name == hip);
SHOAL_DRIVER_FUNCTIONS(BOTH, NOTHING, ONLY)
static_assert(kHipUncached == hipDeviceMallocUncached && kHipAnyKind == hipMemcpyDefault);
#else
// The header renames a function to its newest version, and the table must name that one.
#define BOTH(name, cuda, version, hip, parameters) \
  AGREES(cuda, parameters) static_assert(std::string_view(EXPANDED(cuda)) == #cuda #version);
#define ONLY(name, cuda, version, parameters) \
  AGREES(cuda, parameters) static_assert(std::string_view(EXPANDED(cuda)) == #cuda #version);
#define CONSTANT(name, value, cuda, hip) static_assert(name == cuda);
SHOAL_DRIVER_FUNCTIONS(BOTH, ONLY, NOTHING)
#endif
SHOAL_DRIVER_CONSTANTS(CONSTANT)
