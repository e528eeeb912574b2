// One call of torch.distributed on plain tensors, checked and ready for the engine.
#pragma once

#include "bindings/torch_state.h"

namespace shoal {

// The arguments of a call, by their meaning. An argument that the caller left out is not valid().
struct TorchArguments {
  nb::handle group, async_op, op, tag;
  nb::handle rank, group_rank;  // the root or the peer, as a rank of the job or of the group
  // A call in place has only an `output`. `outputs` and `inputs` are lists of tensors.
  nb::handle output, input, outputs, inputs;
  nb::handle output_splits, input_splits;
  nb::handle entries;  // the list of batch_isend_irecv
};

class TorchCall {
 public:
  TorchCall(const TorchState& state, TorchGroup group, bool is_async)
      : state_(state), group_(std::move(group)), is_async_(is_async) {}

  // These return false for anything unusual or wrong, which is left to torch's own function.
  bool prepare_collective(Operation operation, const TorchArguments& arguments);
  bool prepare_send_recv(bool sending, const TorchArguments& arguments);

  // Returns what torch's function would.
  nb::object run();
  // Runs a whole batch_isend_irecv. It returns no object, and starts nothing, if any entry is unusual.
  static nb::object try_batch(const TorchState& state, nb::handle entries);
  // Returns a collective's operation, inputs, outputs, reduction, root, tag and splits, for the recorder.
  nb::tuple describe() const;
  nb::handle backend() const { return group_.backend; }

 private:
  int find_rank(const TorchArguments& arguments, int if_absent) const;
  std::optional<TensorView> take(nb::handle tensor);
  bool take_one(nb::handle tensor, nb::object& kept, Bytes& bytes);
  bool take_blocks(nb::handle tensor, nb::handle list, nb::handle splits, nb::object& kept,
                   Array<Bytes>& blocks);
  bool take_buffers(const TorchArguments& arguments);

  const TorchState& state_;
  TorchGroup group_;
  bool is_async_;

  Call call_;
  std::shared_ptr<SendRecv> send_recv_;  // in place of `call_`
  int global_source_ = -1;
  std::optional<Dtype> dtype_;
  nb::object output_, input_;  // each a tensor, a tuple of tensors, or not valid
  nb::object output_splits_, input_splits_;
};

}  // namespace shoal
