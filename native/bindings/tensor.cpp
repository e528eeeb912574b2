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

TensorReader::TensorReader(nb::tuple types) : types_(types), is_neg_(types[0].attr("is_neg")) {
  const nb::object capsule = nb::getattr(types[0], "__dlpack_c_exchange_api__", nb::none());
  struct Api {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    decltype(describe_) describe;
  };
  const auto* api = static_cast<const Api*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api) PyErr_Clear();
  describe_ = api && api->major == 1 ? api->describe : nullptr;
}

std::optional<TensorView> TensorReader::view(nb::handle object) const {
  bool is_plain = false;
  for (nb::handle type : types_) is_plain |= object.type().is(type);
  if (!describe_ || !is_plain) return std::nullopt;
  if (ask(is_neg_, object.ptr())) return std::nullopt;  // DLPack cannot describe a lazily negated view.
  Tensor tensor;
  if (describe_(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<Dtype> dtype = dtype_of(tensor.dtype);
  const bool complex = dtype >= Dtype::complex32 && dtype <= Dtype::complex128;  // may be lazily conjugated
  if (!dtype || complex || tensor.device_type != nb::device::cpu::value) return std::nullopt;
  int64_t count = 1;
  for (int axis = tensor.axes - 1; axis >= 0; --axis) {
    if (tensor.strides && tensor.shape[axis] != 1 && tensor.strides[axis] != count) return std::nullopt;
    count *= tensor.shape[axis];
  }
  if (!tensor.data && count > 0) return std::nullopt;
  const Bytes bytes = count > 0 ? Bytes(tensor.data + tensor.offset, count * info(*dtype).size) : Bytes();
  return TensorView{bytes, *dtype, static_cast<size_t>(tensor.axes > 0 ? tensor.shape[0] : 1)};
}

nb::object TensorReader::read(nb::handle object) const {
  const std::optional<TensorView> found = view(object);
  if (!found) return nb::none();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(found->bytes.data()),
                        found->bytes.size() / info(found->dtype).size, static_cast<int>(found->dtype),
                        object);
}

}  // namespace shoal
