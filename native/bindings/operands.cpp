#include "bindings/operands.h"

#include <numeric>

namespace shoal {
namespace {

[[noreturn]] void refuse(const auto&... why) { throw Error(Fault::usage, why...); }

std::optional<Dtype> pick_by_size(size_t size, std::initializer_list<Dtype> candidates) {
  for (Dtype dtype : candidates) {
    if (info(dtype).size == size) return dtype;
  }
  return std::nullopt;
}

std::optional<Dtype> dtype_of_format(std::string_view format, size_t size) {
  if (format.starts_with('<') || format.starts_with('=') || format.starts_with('@')) format.remove_prefix(1);
  auto with_code = [&](uint8_t code) {  // a DLDataTypeCode, as in dtype_of()
    return dtype_of(nb::dlpack::dtype{code, static_cast<uint8_t>(size * 8), 1});
  };
  if (format == "Zf" || format == "Zd") return with_code(5);
  if (format.size() != 1) return std::nullopt;
  // clang-format off
  switch (format[0]) {
    case 'b': case 'h': case 'i': case 'l': case 'q':           return with_code(0);
    case 'B': case 'H': case 'I': case 'L': case 'Q': case 'c': return with_code(1);
    case 'e': case 'f': case 'd':                               return with_code(2);
    case '?':                                                   return with_code(6);
    default:                                                    return std::nullopt;
  }
  // clang-format on
}

// The start of NumPy's PyArrayObject, which is the same in NumPy 1 and 2. The buffer protocol would take a
// tenth of a short call.
struct NumpyArray {
  static constexpr int kContiguous = 0x1, kWritable = 0x400;
  struct Description {
    PyObject head;
    PyObject* scalar_type;
    char kind, format, byte_order;
  };

  static const NumpyArray* from(nb::handle object) {
    static const PyTypeObject* known = nullptr;
    const PyTypeObject* type = Py_TYPE(object.ptr());
    if (!known && !(type->tp_flags & Py_TPFLAGS_HEAPTYPE) &&
        type->tp_name == std::string_view("numpy.ndarray"))
      known = type;
    return type == known ? reinterpret_cast<const NumpyArray*>(object.ptr()) : nullptr;
  }

  // Only for the common dtypes.
  std::optional<Dtype> dtype() const {
    if (description->byte_order != '=') return std::nullopt;
    // clang-format off
    switch (description->format) {
      case 'e': return Dtype::float16;
      case 'f': return Dtype::float32;
      case 'd': return Dtype::float64;
      case 'i': return Dtype::int32;
      case 'l': return Dtype::int64;
      default:  return std::nullopt;
    }
    // clang-format on
  }

  PyObject head;
  std::byte* data;
  int axes;
  const Py_ssize_t *shape, *strides;
  PyObject* base;
  const Description* description;
  int flags;
};

// Memory that is not contiguous, and its packed copy.
struct Strided {
  struct Axis {
    size_t size;
    ptrdiff_t stride;
  };

  void transfer(bool pack) const {
    std::byte* next = packed.data();
    auto walk = [&](auto& self, std::byte* at, size_t axis) -> void {
      if (axis == axes.size()) {
        pack ? std::memcpy(next, at, item) : std::memcpy(at, next, item);
        next += item;
        return;
      }
      for (size_t index = 0; index < axes[axis].size; ++index) {
        self(self, at + static_cast<ptrdiff_t>(index) * axes[axis].stride, axis + 1);
      }
    };
    walk(walk, origin, 0);
  }

  std::byte* origin;
  size_t item;  // the bytes in each contiguous run
  std::vector<Axis> axes;
  Buffer packed;
};

}  // namespace

std::optional<Dtype> dtype_of(nb::dlpack::dtype dtype) {
  using enum Dtype;
  if (dtype.lanes != 1) return std::nullopt;
  const size_t size = dtype.bits / 8;
  // clang-format off
  switch (dtype.code) {  // DLDataTypeCode
    case 0:  return pick_by_size(size, {int8, int16, int32, int64});
    case 1:  return pick_by_size(size, {uint8, uint16, uint32, uint64});
    case 2:  return pick_by_size(size, {float32, float16, float64});
    case 4:  return pick_by_size(size, {bfloat16});
    case 5:  return pick_by_size(size, {complex32, complex64, complex128});
    case 6:  return pick_by_size(size, {boolean});
    case 10: return float8_e4m3fn;
    case 11: return float8_e4m3fnuz;
    case 12: return float8_e5m2;
    case 13: return float8_e5m2fnuz;
    case 14: return float8_e8m0fnu;
    default: return std::nullopt;
  }
  // clang-format on
}

nb::dlpack::dtype dlpack_dtype_of(Dtype dtype) {
  nb::dlpack::dtype found{0, static_cast<uint8_t>(info(dtype).size * 8), 1};
  while (dtype_of(found) != dtype) ++found.code;
  return found;
}

struct Operands::Held : Recycled {
  ~Held() {
    if (view.obj) PyBuffer_Release(&view);
  }

  // Sets `dtype`, `rows` and `bytes`, and packs memory that is not contiguous.
  void lay_out(const void* data, Dtype type, size_t axes, auto size_of, auto stride_of) {
    dtype = type;
    auto* origin = static_cast<std::byte*>(const_cast<void*>(data));
    size_t total = info(dtype).size, run = total, outer = axes;
    for (size_t axis = 0; axis < axes; ++axis) total *= size_of(axis);
    while (outer > 0 && (size_of(outer - 1) == 1 || stride_of(outer - 1) == static_cast<ptrdiff_t>(run))) {
      run *= size_of(--outer);
    }
    rows = axes > 0 ? size_of(0) : 1;
    bytes = {origin, total};
    if (outer == 0 || total == 0) return;
    strided.emplace(origin, run, std::vector<Strided::Axis>(), Buffer(total));
    for (size_t axis = 0; axis < outer; ++axis) strided->axes.push_back({size_of(axis), stride_of(axis)});
    strided->transfer(/*pack=*/true);
    bytes = strided->packed.span();
  }

  void take_raw(nb::handle buffer) {
    const auto fields = nb::cast<nb::tuple>(buffer);
    owner = fields;
    dtype = static_cast<Dtype>(nb::cast<uint8_t>(fields[2]));
    rows = nb::cast<size_t>(fields[1]);
    bytes = {reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(fields[0])), rows * info(dtype).size};
  }

  bool take_numpy(nb::handle buffer) {
    const NumpyArray* numpy = NumpyArray::from(buffer);
    const int needed = NumpyArray::kContiguous | (written ? NumpyArray::kWritable : 0);
    const std::optional<Dtype> type =
        numpy && (numpy->flags & needed) == needed ? numpy->dtype() : std::nullopt;
    if (!type) return false;
    owner = nb::borrow(buffer);
    dtype = *type;
    rows = numpy->axes > 0 ? numpy->shape[0] : 1;
    bytes = {numpy->data, std::accumulate(numpy->shape, numpy->shape + numpy->axes, size_t{info(dtype).size},
                                          std::multiplies())};
    return true;
  }

  bool take_buffer(nb::handle buffer) {
    if (!PyObject_CheckBuffer(buffer.ptr())) return false;
    if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
      view.obj = nullptr;
      PyErr_Clear();
      return false;
    }
    if (written && view.readonly) refuse("the buffer is read-only, but the result must be written to it");
    const char* format = view.format ? view.format : "B";
    const std::optional<Dtype> type = dtype_of_format(format, view.itemsize);
    if (!type)
      refuse("buffers of format \"", format, "\" are not supported; use plain numbers in native byte order");
    if (!view.strides) {  // A ctypes array has no strides, and is contiguous.
      dtype = *type;
      bytes = {static_cast<std::byte*>(view.buf), static_cast<size_t>(view.len)};
      rows = view.ndim > 0 && view.shape ? view.shape[0] : view.len / view.itemsize;
      return true;
    }
    lay_out(
        view.buf, *type, view.ndim, [&](size_t axis) -> size_t { return view.shape[axis]; },
        [&](size_t axis) { return view.strides[axis]; });
    return true;
  }

  void take_dlpack(nb::handle buffer) {
    for (const char* flag : {"is_neg", "is_conj"}) {  // torch's lazy views, which DLPack cannot describe
      if (!nb::hasattr(buffer, flag) || !buffer.attr(flag)().is(Py_True)) continue;
      refuse("the tensor is a negated or conjugated view; call resolve_neg() or resolve_conj() first");
    }
    nb::ndarray<> writable;
    if (nb::try_cast(buffer, writable, /*convert=*/false)) {
      array = nb::ndarray<nb::ro>(writable);
    } else if (!nb::try_cast(buffer, array, /*convert=*/false)) {
      refuse("expected a NumPy array, or an object with the buffer protocol or DLPack, but this ",
             nb::inst_name(buffer).c_str(), " gives neither");
    } else if (written) {
      refuse("the buffer is read-only, but the result must be written to it");
    }
    if (array.device_type() != nb::device::cpu::value &&
        array.device_type() != nb::device::cuda_host::value) {
      refuse("a Communicator takes host memory only; pass device tensors through torch.distributed");
    }
    const std::optional<Dtype> type = dtype_of(array.dtype());
    if (!type) refuse("the buffer's DLPack dtype (code ", array.dtype().code, ") is not supported");
    lay_out(
        array.data(), *type, array.ndim(), [&](size_t axis) { return array.shape(axis); },
        [&](size_t axis) -> ptrdiff_t {
          return array.stride(axis) * static_cast<ptrdiff_t>(array.itemsize());
        });
  }

  Held* earlier;  // The buffers of a call form a linked list.
  bool written = false;
  Bytes bytes;
  Dtype dtype;
  size_t rows;
  Py_buffer view{};
  nb::ndarray<nb::ro> array;
  nb::object owner;
  std::optional<Strided> strided;
};

Operands::Operands(Operands&& other) noexcept
    : raw_(other.raw_), dtype_(other.dtype_), last_(std::exchange(other.last_, nullptr)) {}

Operands::~Operands() {
  while (last_) delete std::exchange(last_, last_->earlier);
}

Operands::Held& Operands::hold(nb::handle buffer, Access access) {
  Held& held = *new Held;
  held.earlier = std::exchange(last_, &held);
  held.written = access == Access::write;
  if (raw_) {
    held.take_raw(buffer);
    const nb::handle place = PyTuple_GET_SIZE(buffer.ptr()) > 4 ? PyTuple_GET_ITEM(buffer.ptr(), 4) : nullptr;
    if (dtype_ && !place.is(place_)) refuse("a call's tensors must all be on the same device");
    place_ = place;
  } else if (!held.take_numpy(buffer) && !held.take_buffer(buffer)) {
    held.take_dlpack(buffer);
  }
  if (dtype_ && dtype_ != held.dtype) {
    refuse("a call's buffers must have one dtype, but these have ", info(*dtype_).name, " and ",
           info(held.dtype).name);
  }
  dtype_ = held.dtype;
  return held;
}

void Operands::keep(nb::handle owner) {
  if (!owner.is_valid()) return;
  Held& held = *new Held;
  held.earlier = std::exchange(last_, &held);
  held.owner = nb::borrow(owner);
}

Bytes Operands::one(nb::handle buffer, Access access) { return hold(buffer, access).bytes; }

Array<Bytes> Operands::blocks(nb::handle buffers, Access access, int ranks, nb::handle splits) {
  auto check_length = [&](nb::handle list, const char* items) {
    if (nb::len(list) == static_cast<size_t>(ranks)) return;
    refuse("expected ", items, " for each of ", ranks, " ranks, but got ", nb::len(list));
  };
  Array<Bytes> blocks(ranks);
  if (PyList_Check(buffers.ptr()) || (!raw_ && PyTuple_Check(buffers.ptr()))) {
    if (!splits.is_none()) refuse("splits go with a single buffer, not with a list");
    check_length(buffers, "a buffer");
    for (int rank = 0; rank < ranks; ++rank) blocks[rank] = one(buffers[rank], access);
    return blocks;
  }
  const Held& whole = hold(buffers, access);
  if (splits.is_none()) {
    const size_t elements = whole.bytes.size() / info(whole.dtype).size, size = whole.bytes.size() / ranks;
    if (elements % ranks != 0) {
      refuse(elements, " elements do not divide evenly among ", ranks, " ranks");
    }
    for (int rank = 0; rank < ranks; ++rank) blocks[rank] = whole.bytes.subspan(rank * size, size);
    return blocks;
  }
  check_length(splits, "a split");
  const size_t row = whole.rows > 0 ? whole.bytes.size() / whole.rows : 0;
  size_t used = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    size_t rows;
    if (!nb::try_cast(splits[rank], rows) || rows > SIZE_MAX / ranks)
      refuse("a split must be a whole number, 0 or more");
    blocks[rank] = clip(whole.bytes, used * row, rows * row);
    used += rows;
  }
  if (used != whole.rows) {
    refuse("the splits add up to ", used, ", but the buffer's length is ", whole.rows);
  }
  return blocks;
}

void Operands::write_back_after(Request& request) const {
  auto next_from = [](const Held* held) {
    while (held && !(held->strided && held->written)) held = held->earlier;
    return held;
  };
  const Held* first = next_from(last_);
  if (!first) return;
  request.on_success = [=] {
    for (const Held* held = first; held; held = next_from(held->earlier))
      held->strided->transfer(/*pack=*/false);
  };
}

}  // namespace shoal
