// For shoal.ep alone. Like all raw buffers, its addresses are taken on trust; `keep` holds their owners.
#include "bindings/experts.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "collectives/operations.h"
#include "collectives/row_indices.h"
#include "collectives/rows.h"
#include "reduce/reduce.h"

namespace shoal {
namespace {

constexpr Operation kAllToAll = operation_named("all_to_all");
constexpr Operation kDispatch = operation_named("dispatch"), kCombine = operation_named("combine");

using ColumnRow = std::tuple<uintptr_t, uintptr_t, size_t>;

template <class T = std::byte>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Of a contiguous array, which the caller keeps alive.
Bytes memory_of(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const Bytes memory(static_cast<std::byte*>(view.buf), view.len);
  PyBuffer_Release(&view);
  return memory;
}

template <class T = int64_t>
std::span<T> numbers_in(nb::handle array) {
  const Bytes memory = memory_of(array);
  return {reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T)};
}

// `hop` is a shoal.ep._hop.Hop.
std::shared_ptr<RowExchange> start(const nb::tuple& hop, const std::vector<ColumnRow>& columns) {
  auto job = std::make_shared<RowExchange>();
  job->tokens = nb::cast<size_t>(hop[0]);
  job->hop = {numbers_in(hop[1]), numbers_in(hop[2]), numbers_in(hop[3])};
  if (const nb::object places = hop[5]; !places.is_none()) {
    job->hop.places = numbers_in(places).data();
    job->hop.fanout = nb::cast<size_t>(places.attr("shape")[1]);
  }
  for (const auto& [tokens, rows, width] : columns) job->columns.push_back({at(tokens), at(rows), width});
  return job;
}

nb::object issue(GroupHandle& group, Operation operation, std::shared_ptr<RowExchange> job, nb::handle keep,
                 bool async_op) {
  Operands operands(true);
  operands.one(nb::make_tuple(0, 0, 0, keep), Access::read);
  Call call{.signature = {.operation = operation, .dtype = job->dtype}};
  for (const Column& column : job->columns) call.signature.count += column.width;
  call.signature.shape = mix(job->wishes.sent.size(), job->is_wide);
  call.rows = std::move(job);
  return group.issue(std::move(call), operands, async_op);
}

void bind_indices(nb::module_& module) {
  using Numbers = nb::handle;
  module.def("list_sends", [](Numbers experts, size_t top_k, int32_t local, Numbers sent, Numbers counts) {
    return list_sends(numbers_in<int32_t>(experts), top_k, local, numbers_in(sent), numbers_in(counts));
  });
  module.def(
      "keep_own", [](Numbers labels, size_t width, size_t top_k, int64_t first, Numbers own, Numbers counts) {
        keep_own(numbers_in<int32_t>(labels), width, top_k, first, numbers_in(own), numbers_in(counts));
      });
  module.def("place_by_expert", [](Numbers experts, Numbers next, Numbers places) {
    place_by_expert(numbers_in(experts), numbers_in(next), numbers_in(places));
  });
  module.def("list_wishes", [](Numbers wishes, size_t local, Numbers tokens, Numbers experts,
                               Numbers counts) {
    list_wishes(numbers_in<char>(wishes), local, numbers_in(tokens), numbers_in(experts), numbers_in(counts));
  });
}

}  // namespace

void bind_experts(nb::module_& module, nb::class_<GroupHandle>& type) {
  using namespace nb::literals;
  bind_indices(module);
  module.def("address_of",
             [](nb::handle array) { return reinterpret_cast<uintptr_t>(memory_of(array).data()); });
  module.def("quantize", [](int dtype, uintptr_t from, uintptr_t to, uintptr_t scales, size_t rows,
                            size_t channels, bool power_of_two) {
    without_gil(
        [&] { quantize({Dtype(dtype), at(from), at(to), at<float>(scales), rows, channels, power_of_two}); });
  });
  // An even all_to_all under another name, which its errors then bear.
  type.def("_announce", [](GroupHandle& group, std::string_view operation, nb::handle output,
                           nb::handle input, bool async_op) {
    Operands operands(false);
    Call call{.inputs = operands.blocks(input, Access::read, group.size),
              .outputs = operands.blocks(output, Access::write, group.size)};
    call.signature = {.operation = kAllToAll, .dtype = operands.dtype()};
    prepare(call, group.rank, group.size);
    call.signature.operation = operation_named(operation);
    return group.issue(std::move(call), operands, async_op);
  });
  type.def(
      "_dispatch",
      [](GroupHandle& group, const nb::tuple& hop, const std::vector<ColumnRow>& columns,
         std::optional<std::tuple<uintptr_t, uintptr_t, size_t, size_t>> wishes, nb::handle keep,
         bool async_op) {
        std::shared_ptr<RowExchange> job = start(hop, columns);
        if (wishes) {
          const auto [sent, received, size, experts] = *wishes;
          job->wishes = {{at(sent), size}, {at(received), size}, experts};
        }
        return issue(group, kDispatch, std::move(job), keep, async_op);
      },
      "hop"_a, "columns"_a, "wishes"_a.none(), "keep"_a.none(), "async_op"_a);
  type.def("_combine", [](GroupHandle& group, const nb::tuple& hop, const ColumnRow& column, int dtype,
                          uintptr_t row_weights, uintptr_t sent_weights, const std::vector<uintptr_t>& biases,
                          bool is_wide, nb::handle keep, bool async_op) {
    std::shared_ptr<RowExchange> job = start(hop, {column});
    job->dtype = Dtype(dtype);
    job->row_weights = at<float>(row_weights);
    job->sent_weights = at<float>(sent_weights);
    for (uintptr_t bias : biases) job->biases.push_back(at(bias));
    job->is_wide = is_wide;
    return issue(group, kCombine, std::move(job), keep, async_op);
  });
}

}  // namespace shoal
