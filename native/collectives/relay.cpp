// A node passes each slice on to its children as soon as it has it, with kDepth slices under way, so a deep
// tree costs one slice's delay per level and not the whole buffer's.
#include "collectives/patterns.h"

namespace shoal {

Task relay(Strand& strand, const TreeNode& node, Bytes buffer) {
  constexpr size_t kSlice = 512 * KiB;
  constexpr size_t kDepth = 8;
  const size_t slices = ceil_div(buffer.size(), kSlice), depth = std::min(slices, kDepth);
  const size_t children = node.children.size();
  Array<Message> in(depth), out(depth * children);
  auto expect = [&](size_t index) {
    if (node.parent < 0 || index >= slices) return;
    strand.receive(in[index % depth], node.parent, clip(buffer, index * kSlice, kSlice));
  };
  for (size_t index = 0; index < depth; ++index) expect(index);
  for (size_t index = 0; index < slices; ++index) {
    co_await strand.wait(in[index % depth]);
    expect(index + depth);
    for (size_t child = 0; child < children; ++child) {
      Message& message = out[index % depth * children + child];
      co_await strand.wait(message);
      strand.send(message, node.children[child], clip(buffer, index * kSlice, kSlice));
    }
  }
  for (Message& message : out) co_await strand.wait(message);
}

}  // namespace shoal
