// Reads a tensor's address, count and dtype through DLPack's C exchange API. That takes a quarter of the time
// of asking for them in Python.
#pragma once

#include "bindings/runtime.h"

namespace shoal {

struct TensorView {
  Bytes bytes;
  Dtype dtype;
  size_t rows;  // the length of dimension 0, or 1 for a scalar
};

class TensorReader {
 public:
  // `types` are the classes whose instances are plain tensors. The first is torch.Tensor.
  explicit TensorReader(nb::tuple types);

  bool is_available() const { return describe_; }
  // Returns nothing unless the tensor is plain, contiguous, real and on the CPU.
  std::optional<TensorView> view(nb::handle tensor) const;
  // The same, as the raw tuple of Operands, or None.
  nb::object read(nb::handle tensor) const;

 private:
  struct Tensor;
  nb::tuple types_;
  nb::object is_neg_;
  int (*describe_)(void* object, Tensor* out);
};

// Calls `function`, and returns whether its result is true.
inline bool ask(nb::handle function, PyObject* argument = nullptr) {
  const nb::object result =
      nb::steal(PyObject_Vectorcall(function.ptr(), &argument, argument ? 1 : 0, nullptr));
  if (!result.is_valid()) throw nb::python_error();
  return PyObject_IsTrue(result.ptr());
}

}  // namespace shoal
