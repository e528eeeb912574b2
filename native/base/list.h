// An intrusive linked list, which never allocates.
#pragma once

namespace shoal {

// The base class of an object that can be in a List<T>. The object leaves the list when it is destroyed.
template <class T>
class Listed {
 public:
  Listed() = default;
  Listed(const Listed&) = delete;
  Listed& operator=(const Listed&) = delete;
  ~Listed() { unlist(); }

  bool listed() const { return next_ != this; }
  void unlist() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

 private:
  template <class>
  friend class List;
  Listed* previous_ = this;
  Listed* next_ = this;
};

// A first-in, first-out list that does not own its items.
template <class T>
class List {
  using Node = Listed<T>;

 public:
  struct Iterator {
    Node* node;
    T& operator*() const { return static_cast<T&>(*node); }
    void operator++() { node = node->next_; }
    bool operator==(const Iterator&) const = default;
  };

  ~List() {
    while (!empty()) head_.next_->unlist();
  }

  bool empty() const { return !head_.listed(); }
  T& front() const { return static_cast<T&>(*head_.next_); }
  Iterator begin() const { return {head_.next_}; }
  Iterator end() const { return {const_cast<Node*>(&head_)}; }

  // An item that is already listed keeps its place.
  void push(T& item) {
    Node& node = item;
    if (node.listed()) return;
    node.previous_ = head_.previous_;
    node.next_ = &head_;
    head_.previous_->next_ = &node;
    head_.previous_ = &node;
  }

  T& pop() {
    T& item = front();
    head_.next_->unlist();
    return item;
  }

 private:
  Node head_;
};

}  // namespace shoal
