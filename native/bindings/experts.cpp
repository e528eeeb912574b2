// For shoal.ep alone. Like all raw buffers, its addresses are taken on trust; `keep` holds their owners.
#include "bindings/experts.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/links.h"
#include "collectives/rows.h"

namespace shoal {
namespace {

using Numbers = nb::ndarray<const int64_t, nb::c_contig>;
using HopArrays = std::tuple<Numbers, Numbers, Numbers, std::optional<Numbers>>;
using ColumnRow = std::tuple<uintptr_t, uintptr_t, size_t>;

template <class T = std::byte>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

std::shared_ptr<RowExchange> start(const HopArrays& arrays, const std::vector<ColumnRow>& columns) {
  const auto span = [](const Numbers& numbers) { return std::span(numbers.data(), numbers.size()); };
  const auto& [sent, sent_counts, arrival_counts, places] = arrays;
  auto job = std::make_shared<RowExchange>();
  job->hop = {span(sent), span(sent_counts), span(arrival_counts), places ? places->data() : nullptr,
              places ? places->shape(1) : 0};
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

}  // namespace

void bind_experts(nb::class_<GroupHandle>& type) {
  // An even all_to_all under another name, which its errors then bear.
  type.def("_announce", [](GroupHandle& group, std::string_view operation, nb::handle output,
                           nb::handle input, bool async_op) {
    Operands operands(group.raw);
    Array<Bytes> inputs = operands.blocks(input, Access::read, group.size);
    Array<Bytes> outputs = operands.blocks(output, Access::write, group.size);
    Call call = Call::all_to_all(group.rank, std::move(outputs), std::move(inputs), operands.dtype());
    call.signature.operation = Operation(index_named(kOperationNames, operation));
    return group.issue(std::move(call), operands, async_op);
  });
  type.def("_dispatch",
           [](GroupHandle& group, const HopArrays& hop, const std::vector<ColumnRow>& columns,
              std::tuple<uintptr_t, uintptr_t, size_t, size_t> wishes, nb::handle keep, bool async_op) {
             const auto [sent, received, size, experts] = wishes;
             std::shared_ptr<RowExchange> job = start(hop, columns);
             job->wishes = {{at(sent), size}, {at(received), size}, experts};
             return issue(group, Operation::dispatch, std::move(job), keep, async_op);
           });
  type.def("_combine",
           [](GroupHandle& group, const HopArrays& hop, const ColumnRow& column, int dtype, size_t tokens,
              uintptr_t row_weights, uintptr_t sent_weights, const std::vector<uintptr_t>& biases,
              bool is_wide, nb::handle keep, bool async_op) {
             std::shared_ptr<RowExchange> job = start(hop, {column});
             job->dtype = Dtype(dtype);
             job->tokens = tokens;
             job->row_weights = at<float>(row_weights);
             job->sent_weights = at<float>(sent_weights);
             for (uintptr_t bias : biases) job->biases.push_back(at(bias));
             job->is_wide = is_wide;
             return issue(group, Operation::combine, std::move(job), keep, async_op);
           });
}

}  // namespace shoal
