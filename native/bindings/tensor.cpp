#include "bindings/tensor.h"

#include "bindings/operands.h"

namespace shoal {

// DLPack 1's DLTensor.
struct TensorReader::Tensor {
  std::byte* data;
  int32_t device_type, device_id;
  int32_t axes;
  nb::dlpack::dtype dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t offset;
};

TensorReader::TensorReader(nb::handle capsule) {
  struct Api {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    decltype(describe_) describe;
  };
  const auto* api = static_cast<const Api*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api) PyErr_Clear();
  describe_ = api && api->major == 1 ? api->describe : nullptr;
}

nb::object TensorReader::read(nb::handle object) const {
  Tensor tensor;
  if (!describe_ || describe_(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return nb::none();
  }
  const std::optional<Dtype> dtype = dtype_of(tensor.dtype);
  const bool complex = dtype >= Dtype::complex32 && dtype <= Dtype::complex128;  // may be lazily conjugated
  if (!dtype || complex || !tensor.data || tensor.device_type != nb::device::cpu::value) return nb::none();
  int64_t count = 1;
  for (int axis = tensor.axes - 1; axis >= 0; --axis) {
    if (tensor.strides && tensor.shape[axis] != 1 && tensor.strides[axis] != count) return nb::none();
    count *= tensor.shape[axis];
  }
  return nb::make_tuple(reinterpret_cast<uintptr_t>(tensor.data + tensor.offset), count,
                        static_cast<int>(*dtype), object);
}

}  // namespace shoal
