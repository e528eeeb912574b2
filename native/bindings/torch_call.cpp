#include "bindings/torch_call.h"

#include "collectives/operations.h"

namespace shoal {
namespace {

bool is_given(nb::handle argument) { return argument.is_valid() && !argument.is_none(); }

bool is_absent_or_empty(nb::handle list) {
  return !is_given(list) || (PyList_CheckExact(list.ptr()) && PyList_GET_SIZE(list.ptr()) == 0);
}

nb::list as_list(nb::handle tensors) {
  if (tensors.is_valid() && PyTuple_CheckExact(tensors.ptr())) return nb::list(tensors);
  nb::list list;
  if (tensors.is_valid()) list.append(tensors);
  return list;
}

// Gives each rank `splits[rank]` rows, or an equal number of rows.
bool split_rows(const TensorView& whole, nb::handle splits, Array<Bytes>& blocks) {
  const bool is_even = is_absent_or_empty(splits);
  if (!is_even && (!PyList_CheckExact(splits.ptr()) || nb::len(splits) != blocks.size())) return false;
  const size_t row = whole.rows > 0 ? whole.bytes.size() / whole.rows : 0;
  size_t used = 0;
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    size_t rows = whole.rows / blocks.size();
    if (!is_even && !nb::try_cast(nb::handle(PyList_GET_ITEM(splits.ptr(), rank)), rows, /*convert=*/false))
      return false;
    if (rows > whole.rows - used) return false;
    blocks[rank] = whole.bytes.subspan(used * row, rows * row);
    used += rows;
  }
  return used == whole.rows;
}

}  // namespace

// Returns -1 if the arguments name no rank of the group.
int TorchCall::find_rank(const TorchArguments& arguments, int if_absent) const {
  const bool is_global = is_given(arguments.rank);
  if (is_global && is_given(arguments.group_rank)) return -1;
  const int rank = is_global                        ? state_.to_group_rank(group_.group, arguments.rank)
                   : is_given(arguments.group_rank) ? as_rank(arguments.group_rank)
                                                    : if_absent;
  return rank < group_.native->size ? rank : -1;
}

std::optional<TensorView> TorchCall::take(nb::handle tensor) {
  const std::optional<TensorView> view = tensor.is_valid() ? state_.tensors.view(tensor) : std::nullopt;
  // torch passes float8 to a backend as another dtype, and so does a rank that falls back.
  if (!view || view->dtype >= Dtype::float8_e4m3fn || dtype_.value_or(view->dtype) != view->dtype)
    return std::nullopt;
  dtype_ = view->dtype;
  return view;
}

bool TorchCall::take_one(nb::handle tensor, nb::object& kept, Bytes& bytes) {
  const std::optional<TensorView> view = take(tensor);
  if (!view) return false;
  kept = nb::borrow(tensor);
  bytes = view->bytes;
  return true;
}

// The blocks come from a `list` with a tensor for each rank, or else from one `tensor`.
bool TorchCall::take_blocks(nb::handle tensor, nb::handle list, nb::handle splits, nb::object& kept,
                            Array<Bytes>& blocks) {
  blocks = Array<Bytes>(group_.native->size);
  if (!list.is_valid()) {
    std::optional<TensorView> whole = take(tensor);
    if (!whole) return false;
    kept = nb::borrow(tensor);
    // Only an all_to_all splits by rows. The others split by elements.
    if (info(call_.signature.operation).buffers != Buffers::exchange)
      whole->rows = whole->bytes.size() / info(whole->dtype).size;
    return split_rows(*whole, splits, blocks);
  }
  if (!PyList_CheckExact(list.ptr()) || nb::len(list) != blocks.size()) return false;
  kept = nb::tuple(list);  // The caller may change its list while the call runs.
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    const std::optional<TensorView> view = take(PyTuple_GET_ITEM(kept.ptr(), rank));
    if (!view) return false;
    blocks[rank] = view->bytes;
  }
  return true;
}

bool TorchCall::take_buffers(const TorchArguments& arguments) {
  const OperationInfo& operation = info(call_.signature.operation);
  const bool has_blocks = operation.root == Root::none || call_.signature.root == group_.native->rank;
  auto blocks = [&](nb::handle tensor, nb::handle list, nb::handle splits, nb::object& kept,
                    Array<Bytes>& to) {
    if (has_blocks) return take_blocks(tensor, list, splits, kept, to);
    to = Array<Bytes>(group_.native->size);
    return is_absent_or_empty(list);
  };
  auto outputs = [&] {
    return blocks(arguments.output, arguments.outputs, arguments.output_splits, output_, call_.outputs);
  };
  auto inputs = [&] {
    return blocks(arguments.input, arguments.inputs, arguments.input_splits, input_, call_.inputs);
  };
  switch (operation.buffers) {
    case Buffers::none:
      return group_.serves_all_devices;  // Otherwise torch must choose which backend runs the barrier.
    case Buffers::in_place:
      return take_one(arguments.output, output_, call_.buffer);
    case Buffers::gather:
      return take_one(arguments.input, input_, call_.buffer) && outputs();
    case Buffers::scatter:
      return take_one(arguments.output, output_, call_.buffer) && inputs();
    default:
      output_splits_ = nb::borrow(arguments.output_splits);
      input_splits_ = nb::borrow(arguments.input_splits);
      return outputs() && inputs();
  }
}

bool TorchCall::prepare_collective(Operation operation, const TorchArguments& arguments) {
  Signature& signature = call_.signature;
  signature.operation = operation;
  if (arguments.op.is_valid()) {
    const std::optional<Reduction> reduction = state_.reduction(arguments.op);
    if (!reduction) return false;
    signature.reduction = *reduction;
  }
  if (info(operation).root != Root::none) {
    // The root of a gather or a scatter is rank 0 of the job unless it is given.
    const bool has_default = info(operation).buffers != Buffers::in_place && !is_given(arguments.rank) &&
                             !is_given(arguments.group_rank);
    signature.root = find_rank(arguments, has_default ? state_.to_group_rank(group_.group, nb::int_(0)) : -1);
    if (signature.root < 0) return false;
  }
  if (!take_buffers(arguments)) return false;
  signature.dtype = dtype_.value_or(signature.dtype);
  try {
    prepare(call_, group_.native->rank, group_.native->size);
  } catch (const Error&) {
    return false;
  }
  return true;
}

bool TorchCall::prepare_send_recv(bool sending, const TorchArguments& arguments) {
  const bool from_any = !sending && is_async_ && !is_given(arguments.rank) && !is_given(arguments.group_rank);
  const int peer = from_any ? kAnySource : find_rank(arguments, -1);
  int32_t tag = 0;
  Bytes bytes;
  if ((peer < 0 && !from_any) || (peer == group_.native->rank && !is_async_) ||
      (arguments.tag.is_valid() && !nb::try_cast(arguments.tag, tag, /*convert=*/false)) ||
      !take_one(arguments.output, output_, bytes)) {
    return false;
  }
  if (!sending && !is_async_) {
    global_source_ =
        is_given(arguments.rank) ? as_rank(arguments.rank) : state_.to_global_rank(group_.group, peer);
    if (global_source_ < 0) return false;
  }
  send_recv_ = make_recycled<SendRecv>(sending, bytes, *dtype_, peer, tag);
  return true;
}

nb::object TorchCall::run() {
  Operands operands(/*raw=*/true);
  if (is_async_ || send_recv_) {
    operands.keep(output_);
    operands.keep(input_);
  }
  GroupHandle& group = *group_.native;
  const nb::object request = send_recv_ ? group.issue(std::move(send_recv_), operands, is_async_)
                                        : group.issue(std::move(call_), operands, is_async_);
  if (is_async_) return state_.make_work(as_list(output_), request);
  return global_source_ >= 0 ? nb::cast(global_source_) : nb::none();
}

nb::object TorchCall::try_batch(const TorchState& state, nb::handle entries) {
  if (!entries.is_valid() || !PyList_CheckExact(entries.ptr())) return {};
  std::optional<TorchGroup> group;
  std::vector<std::shared_ptr<SendRecv>> ops;
  std::vector<nb::object> tensors;
  for (nb::handle item : nb::tuple(entries)) {
    const std::optional<BatchEntry> entry = state.read_entry(item);
    if (entry && !group) group = state.find_group(entry->group, /*is_async=*/true);
    if (!entry || !group || !entry->group.is(group->group)) return {};
    TorchCall call(state, *group, /*is_async=*/true);
    const TorchArguments arguments{
        .tag = entry->tag, .group_rank = entry->group_rank, .output = entry->tensor};
    if (!call.prepare_send_recv(entry->is_send, arguments)) return {};
    ops.push_back(std::move(call.send_recv_));
    tensors.push_back(entry->tensor);
  }
  if (!group) return {};
  const nb::list requests = group->native->issue_batch(ops, tensors);
  nb::list works;
  for (size_t index = 0; index < tensors.size(); ++index)
    works.append(state.make_work(as_list(tensors[index]), requests[index]));
  return works;
}

nb::tuple TorchCall::describe() const {
  const Signature& signature = call_.signature;
  const OperationInfo& operation = info(signature.operation);
  const bool in_place = operation.buffers == Buffers::in_place;
  auto rows = [](nb::handle splits) { return is_given(splits) ? nb::borrow(splits) : nb::list(); };
  const bool has_splits = operation.buffers == Buffers::exchange && !PyTuple_CheckExact(input_.ptr());
  return nb::make_tuple(operation.name, as_list(in_place ? output_ : input_),
                        in_place ? nb::list() : as_list(output_),
                        operation.reduces ? name_of(signature.reduction) : "",
                        operation.root == Root::none ? nb::none() : nb::cast(signature.root), 0,
                        has_splits ? nb::make_tuple(rows(input_splits_), rows(output_splits_)) : nb::tuple());
}

}  // namespace shoal
