// The values that a program caches on a communicator or a datatype.
#pragma once

#include <list>
#include <optional>

namespace colligo::mpi {

/// Thread-safe. The program's callbacks run with no lock held, and get `owner`, the handle of the object.
class Attributes {
 public:
  /// Fortran stores an integer where C stores a pointer, and C then reads the integer's address.
  enum class Language : bool { c, fortran };

  void set(int owner, int keyval, void* value, Language language);
  std::optional<void*> get(int keyval, Language language);
  void erase(int owner, int keyval);
  /// Erases all, the latest first.
  void clear(int owner);
  /// For a duplicate of the object: those that the program's callbacks choose to copy.
  Attributes copy(int owner) const;

 private:
  struct Attribute {
    int keyval;
    void* value;
    Language language;
  };

  std::list<Attribute> list_;
};

}  // namespace colligo::mpi
