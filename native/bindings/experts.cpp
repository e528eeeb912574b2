// The bindings that only shoal.ep uses. Addresses are not checked, and `keep` keeps their owners alive.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/module.h"
#include "collectives/operations.h"
#include "collectives/row_indices.h"
#include "collectives/rows.h"
#include "reduce/reduce.h"

namespace shoal {
namespace {

constexpr Operation kDispatch = operation_named("dispatch"), kCombine = operation_named("combine");

using PairAddresses = std::tuple<uintptr_t, uintptr_t, size_t>;  // a TensorPair

template <class T = std::byte>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Returns the memory of a contiguous array or tensor, which the caller keeps alive.
Bytes memory_of(nb::handle array) {
  if (!PyObject_CheckBuffer(array.ptr())) {
    static const nb::handle address = PyUnicode_InternFromString("data_ptr"),
                            size = PyUnicode_InternFromString("nbytes");
    return {at(nb::cast<uintptr_t>(array.attr(address)())), nb::cast<size_t>(array.attr(size))};
  }
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const Bytes memory(static_cast<std::byte*>(view.buf), view.len);
  PyBuffer_Release(&view);
  return memory;
}

template <class T = int64_t>
std::span<T> span_of(nb::handle array) {
  const Bytes memory = memory_of(array);
  return {reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T)};
}

// `layout` is the named tuple DispatchLayout of src/shoal/ep/_layout.py.
std::shared_ptr<RowExchange> make_exchange(const nb::tuple& layout, const std::vector<PairAddresses>& pairs) {
  auto exchange = std::make_shared<RowExchange>();
  exchange->num_tokens = nb::cast<size_t>(layout[0]);
  exchange->layout = {span_of(layout[1]), span_of(layout[2]), span_of(layout[3])};
  if (const nb::object row_indices = layout[5]; !row_indices.is_none()) {
    exchange->layout.row_indices = span_of(row_indices).data();
    exchange->layout.fanout = nb::cast<size_t>(row_indices.attr("shape")[1]);
  }
  for (const auto& [tokens, rows, width] : pairs) exchange->pairs.push_back({at(tokens), at(rows), width});
  return exchange;
}

nb::object issue(GroupHandle& group, Operation operation, std::shared_ptr<RowExchange> exchange,
                 nb::handle keep, bool async_op) {
  Operands operands(/*raw=*/true);
  operands.keep(keep);
  Call call{.signature = {.operation = operation, .dtype = exchange->dtype}};
  for (const TensorPair& pair : exchange->pairs) call.signature.count += pair.width;
  call.signature.shape = mix(exchange->maps.sent.size(), exchange->sends_float32);
  call.rows = std::move(exchange);
  return group.issue(std::move(call), operands, async_op);
}

void bind_indices(nb::module_& module) {
  using Numbers = nb::handle;  // a NumPy array or a tensor
  module.def("narrow_experts", [](Numbers given, int64_t num_experts, Numbers experts) {
    return narrow_experts(span_of(given), num_experts, span_of<int32_t>(experts));
  });
  module.def("pack_metadata",
             [](Numbers experts, Numbers weights, size_t width, size_t top_k, Numbers metadata) {
               pack_metadata(span_of<int32_t>(experts), span_of<int32_t>(weights), width, top_k,
                             span_of<int32_t>(metadata));
             });
  module.def("list_sends", [](Numbers experts, size_t top_k, int32_t local, Numbers sent, Numbers counts) {
    return list_sends(span_of<int32_t>(experts), top_k, local, span_of(sent), span_of(counts));
  });
  module.def("localize_experts", [](Numbers metadata, size_t width, size_t top_k, int64_t first, Numbers own,
                                    Numbers counts, Numbers weights) {
    localize_experts(span_of<int32_t>(metadata), width, top_k, first, span_of(own), span_of(counts),
                     span_of<int32_t>(weights));
  });
  module.def("assign_rows", [](Numbers experts, Numbers next, Numbers row_indices) {
    assign_rows(span_of(experts), span_of(next), span_of(row_indices));
  });
  module.def("mark_map_entries",
             [](Numbers experts, size_t top_k, size_t max_tokens, size_t local, Numbers map) {
               mark_map_entries(span_of<int32_t>(experts), {top_k, max_tokens, local}, span_of<char>(map));
             });
  module.def("sum_entry_weights", [](Numbers experts, Numbers weights, size_t top_k, size_t max_tokens,
                                     size_t local, Numbers entries, Numbers sums) {
    return sum_entry_weights(span_of<int32_t>(experts), span_of<float>(weights), {top_k, max_tokens, local},
                             span_of(entries), span_of<float>(sums));
  });
  module.def(
      "list_map_entries", [](Numbers maps, size_t local, Numbers tokens, Numbers experts, Numbers counts) {
        list_map_entries(span_of<char>(maps), local, span_of(tokens), span_of(experts), span_of(counts));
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
  // Adds each of the `rows` to the token that its index names. The indices ascend between the `ends`.
  module.def("sum_returned", [](int dtype, const PairAddresses& pair, size_t num_tokens, nb::handle indices,
                                nb::handle ends, const std::vector<uintptr_t>& biases) {
    const auto [tokens, rows, width] = pair;
    const std::span<const int64_t> token_of = span_of(indices), limits = span_of(ends);
    without_gil([&, tokens = tokens, rows = rows, width = width] {
      std::vector<int64_t> cursors(limits.size());
      std::copy(limits.begin(), limits.end() - 1, cursors.begin() + 1);
      std::vector<Term> terms;
      for (size_t token = 0; token < num_tokens; ++token, terms.clear()) {
        for (uintptr_t bias : biases) terms.push_back({at(bias) + token * width});
        for (size_t rank = 0; rank < limits.size(); ++rank) {
          for (int64_t& row = cursors[rank]; row < limits[rank] && size_t(token_of[row]) == token; ++row)
            terms.push_back({at(rows) + row * width});
        }
        sum_rows({Dtype(dtype), at(tokens) + token * width, /*is_wide=*/false,
                  num_tokens * width >= kMinNonTemporalBytes, terms.data(), terms.size(), width});
      }
    });
  });
  type.def(
      "_dispatch",
      [](GroupHandle& group, const nb::tuple& layout, const std::vector<PairAddresses>& pairs,
         std::optional<std::tuple<uintptr_t, uintptr_t, size_t, size_t>> maps, nb::handle keep,
         bool async_op) {
        std::shared_ptr<RowExchange> exchange = make_exchange(layout, pairs);
        if (maps) {
          const auto [sent, received, size, experts] = *maps;
          exchange->maps = {{at(sent), size}, {at(received), size}, experts};
        }
        return issue(group, kDispatch, std::move(exchange), keep, async_op);
      },
      "layout"_a, "pairs"_a, "maps"_a.none(), "keep"_a.none(), "async_op"_a);
  type.def("_combine", [](GroupHandle& group, const nb::tuple& layout, const PairAddresses& pair, int dtype,
                          uintptr_t row_weights, uintptr_t send_weights, const std::vector<uintptr_t>& biases,
                          bool sends_float32, nb::handle keep, bool async_op) {
    std::shared_ptr<RowExchange> exchange = make_exchange(layout, {pair});
    exchange->dtype = Dtype(dtype);
    exchange->row_weights = at<float>(row_weights);
    exchange->send_weights = at<float>(send_weights);
    for (uintptr_t bias : biases) exchange->biases.push_back(at(bias));
    exchange->sends_float32 = sends_float32;
    return issue(group, kCombine, std::move(exchange), keep, async_op);
  });
}

}  // namespace shoal
