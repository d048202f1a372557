// Turns plain C++ functions into MPI's C functions.
//
// A function is written once, with the parameter types below, and reports errors by throwing. Its entry point converts
// the C arguments, and gives an error to the handler of its first communicator.
//
//   in C++                  in C                               in C, for the large-count form
//   Function                nothing; it must come first
//   Communicator&           MPI_Comm
//   Datatype&               MPI_Datatype
//   T&                      T*, which must not be null
//   Count                   int                                MPI_Count
//   Counts                  const int[]                        const MPI_Count[] or const MPI_Aint[]
//   CountResult             int*                               MPI_Count*
#pragma once

#include <climits>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "errors.hpp"

namespace colligo::mpi {

/// The name by which the program called, which lasts as long as the process.
struct Function {
  const char* name;
};

struct Count {
  MPI_Count value;
  bool is_large;

  operator MPI_Count() const { return value; }
};

class Counts {
 public:
  Counts(const int* values) : values_(values), is_large_(false) {}
  Counts(const MPI_Count* values) : values_(values), is_large_(true) {}

  MPI_Count operator[](MPI_Count index) const {
    if (values_ == nullptr) fail(MPI_ERR_ARG, "an array of counts or displacements is null");
    return is_large_ ? static_cast<const MPI_Count*>(values_)[index] : static_cast<const int*>(values_)[index];
  }
  bool is_large() const { return is_large_; }

 private:
  const void* values_;
  bool is_large_;
};

class CountResult {
 public:
  CountResult(int& small) : small_(&small) {}
  CountResult(MPI_Count& large) : large_(&large) {}

  MPI_Count get() const { return large_ != nullptr ? *large_ : *small_; }
  /// Stores MPI_UNDEFINED if `value` does not fit.
  void set(MPI_Count value) const {
    if (large_ != nullptr) *large_ = value;
    if (small_ != nullptr) *small_ = value <= INT_MAX ? static_cast<int>(value) : MPI_UNDEFINED;
  }

 private:
  int* small_ = nullptr;
  MPI_Count* large_ = nullptr;
};

template <class Pointer>
Pointer required(Pointer pointer, const char* what) {
  if (pointer == nullptr) fail(MPI_ERR_ARG, "the {} is null", what);
  return pointer;
}

/// Checks an array that the program passed.
template <class T>
std::span<T> array_of(T* values, MPI_Count count, const char* what) {
  if (count < 0) fail(MPI_ERR_COUNT, "the number of {} is {}", what, count);
  if (count > 0 && values == nullptr) fail(MPI_ERR_ARG, "the array of {} is null", what);
  return {values, static_cast<std::size_t>(count)};
}

/// Copies as much of `text` as fits in `capacity` bytes with a final zero, and returns the copy's length.
int copy_text(std::string_view text, char* to, int capacity);

/// How a parameter of the type `Parameter` is passed in C. Communicators and datatypes are in their own headers.
template <class Parameter, bool large>
struct Argument {
  using C = Parameter;
  static Parameter from(C value) { return value; }
};

template <class T, bool large>
struct Argument<T&, large> {
  using C = T*;
  static T& from(C pointer) { return *required(pointer, "address of an argument or result"); }
};

template <bool large>
struct Argument<Count, large> {
  using C = std::conditional_t<large, MPI_Count, int>;
  static Count from(C value) { return {value, large}; }
};

template <bool large>
struct Argument<Counts, large> {
  using C = const typename Argument<Count, large>::C*;
  static Counts from(C values) { return values; }
};

template <bool large>
struct Argument<CountResult, large> {
  using C = typename Argument<Count, large>::C*;
  static CountResult from(C result) { return *required(result, "address of a result"); }
};

/// The C function for `body`. It returns an error code, unless `body` returns a value.
template <auto body, bool large, bool takes_function, class Result, class... Parameters>
struct EntryPoint {
  static inline const char* name = nullptr;
  static constexpr char letters[] = {(sizeof(typename Argument<Parameters, large>::C) == sizeof(int) ? 'i' : 'w')...,
                                     '\0'};

  static auto call(typename Argument<Parameters, large>::C... arguments) {
    if constexpr (!std::is_void_v<Result>) {
      return body(arguments...);
    } else {
      try {
        if constexpr (takes_function) {
          body(Function{name}, Argument<Parameters, large>::from(arguments)...);
        } else {
          body(Argument<Parameters, large>::from(arguments)...);
        }
        return int{MPI_SUCCESS};
      } catch (const std::exception& error) {
        MPI_Comm comm = MPI_COMM_NULL;
        (note_communicator<Parameters>(comm, arguments), ...);
        return raise_error(error, name, comm);
      }
    }
  }

  template <class Parameter>
  static void note_communicator(MPI_Comm& first, [[maybe_unused]] auto argument) {
    if constexpr (std::is_same_v<Parameter, Communicator&>) first = first == MPI_COMM_NULL ? argument : first;
  }
};

/// The functions that the library implements, by name.
class Functions {
 public:
  /// `aliases` are other names of the same function, such as deprecated ones.
  template <auto body, bool large = false>
  void add(std::string_view name, const auto&... aliases) {
    using C = decltype(entry_point<body, large>(+body));
    for (const std::string_view one : {name, std::string_view(aliases)...}) {
      insert(one, reinterpret_cast<void*>(&C::call), C::letters, C::name);
    }
  }

  /// Adds `name`, and its large-count form.
  template <auto body>
  void add_both(std::string_view name, const auto&... aliases) {
    add<body>(name, aliases...);
    add<body, true>(std::string(name) + "_c");
  }

  /// See `Implementation::find`.
  void* find(std::string_view name, std::string_view parameters) const;

 private:
  struct Entry {
    void* address;
    const char* letters;
  };

  template <auto body, bool large, class Result, class... Parameters>
  static EntryPoint<body, large, false, Result, Parameters...> entry_point(Result (*)(Parameters...));
  template <auto body, bool large, class... Parameters>
  static EntryPoint<body, large, true, void, Parameters...> entry_point(void (*)(Function, Parameters...));

  /// Sets `first_name` to a lasting copy of `name`, unless it is set.
  void insert(std::string_view name, void* address, const char* letters, const char*& first_name);

  std::map<std::string, Entry, std::less<>> entries_;
};

// Each file adds its own.
void define_attributes(Functions& functions);
void define_collectives(Functions& functions);
void define_communicators(Functions& functions);
void define_constructors(Functions& functions);
void define_datatypes(Functions& functions);
void define_environment(Functions& functions);
void define_errors(Functions& functions);
void define_groups(Functions& functions);
void define_info(Functions& functions);
void define_messages(Functions& functions);
void define_neighborhoods(Functions& functions);
void define_operators(Functions& functions);
void define_packing(Functions& functions);
void define_requests(Functions& functions);
void define_send_buffers(Functions& functions);
void define_status(Functions& functions);
void define_topologies(Functions& functions);

}  // namespace colligo::mpi
