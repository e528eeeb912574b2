// What the members of a group tell each other outside the collectives. A note is a header and then a body.
#pragma once

#include <cstdint>

namespace shoal {

enum class NoteKind : uint32_t {
  hello,   // the sender depends on the receiver from now on, and wants to hear of trouble
  failed,  // number: the first collective that fails; detail: the Fault; body: the message
  doomed,  // a member is gone. number: the first collective it cannot be in; detail: its rank; body: why
  left,    // the sender closed the group. number: its collectives; size: long messages it sent; body: why
  ask,     // has the receiver reached collective `number`?
  answer,  // number: as asked; detail: whether it has; body: the ranks it waits for
  offer,   // a send. number: its ticket; tag; size; detail: the Dtype; body: the data, if it is short
  accept,  // the receive for ticket `number` is posted
};

struct NoteHeader {
  NoteKind kind;
  int32_t detail = 0;
  uint64_t number = 0;
  uint64_t size = 0;
  int64_t tag = 0;
  uint64_t group = 0;
  int32_t from = 0, to = 0;
};

}  // namespace shoal
