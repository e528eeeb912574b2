// A node forwards each slice to its children as soon as it has arrived, with kDepth slices in flight. Each
// level of the tree thus adds the delay of one slice, and not that of the whole buffer.
#include "collectives/patterns.h"

namespace shoal {

Task tree_broadcast(Context& context, const TreeNode& node, Bytes buffer, size_t slice) {
  constexpr size_t kDepth = 8;
  const size_t slices = ceil_div(buffer.size(), slice), depth = std::min(slices, kDepth);
  const size_t children = node.children.size();
  SmallArray<Message, 1> in(depth), out(depth * children);
  auto expect = [&](size_t index) {
    if (node.parent < 0 || index >= slices) return;
    context.receive(in[index % depth], node.parent, clip(buffer, index * slice, slice));
  };
  for (size_t index = 0; index < depth; ++index) expect(index);
  for (size_t index = 0; index < slices; ++index) {
    co_await context.wait(in[index % depth]);
    expect(index + depth);
    for (size_t child = 0; child < children; ++child) {
      Message& message = out[index % depth * children + child];
      co_await context.wait(message);
      message.is_awaited = true;
      context.send(message, node.children[child], clip(buffer, index * slice, slice));
    }
  }
  for (Message& message : out) co_await context.wait(message);
}

}  // namespace shoal
