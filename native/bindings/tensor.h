// Reads a tensor's address, count and dtype through DLPack's C exchange API. That takes a quarter of the time
// of asking for them in Python.
#pragma once

#include "bindings/runtime.h"

namespace shoal {

class TensorReader {
 public:
  explicit TensorReader(nb::handle capsule);
  // Returns the raw tuple of Operands, or None unless the tensor is contiguous, real and on the CPU.
  nb::object read(nb::handle tensor) const;

 private:
  struct Tensor;
  int (*describe_)(void* object, Tensor* out);
};

}  // namespace shoal
