// Doubly linked lists whose links lie inside the items, so that joining and leaving a list allocate nothing.
#pragma once

namespace colligo {

template <class Item>
class IntrusiveList;

/// Links an item into at most one list. An item needs one `ListLink` for each list that it can be in at the same time.
template <class Item>
class ListLink {
 public:
  explicit ListLink(Item* item) : item_(item) {}
  ListLink(const ListLink&) = delete;

  /// Does nothing if it is in no list.
  void unlink() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

 private:
  friend IntrusiveList<Item>;

  Item* item_;
  ListLink* previous_ = this;
  ListLink* next_ = this;
};

/// Owns nothing. An item must be unlinked before it is destroyed.
template <class Item>
class IntrusiveList {
 public:
  class Iterator {
   public:
    explicit Iterator(const ListLink<Item>* link) : link_(link) {}
    Item& operator*() const { return *link_->item_; }
    void operator++() { link_ = link_->next_; }
    bool operator==(const Iterator&) const = default;

   private:
    const ListLink<Item>* link_;
  };

  bool empty() const { return head_.next_ == &head_; }
  /// Null if the list is empty.
  Item* front() const { return head_.next_->item_; }
  Iterator begin() const { return Iterator(head_.next_); }
  Iterator end() const { return Iterator(&head_); }

  /// Moves `link` here from whichever list it is in.
  void push_back(ListLink<Item>& link) {
    link.unlink();
    link.previous_ = head_.previous_;
    link.next_ = &head_;
    head_.previous_->next_ = &link;
    head_.previous_ = &link;
  }

  /// Null if the list is empty.
  Item* pop_front() {
    Item* const item = front();
    head_.next_->unlink();
    return item;
  }

 private:
  ListLink<Item> head_{nullptr};
};

}  // namespace colligo
