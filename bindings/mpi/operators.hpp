// MPI's reduction operations, applied to the elements of a datatype.
#pragma once

#include <colligo/reduction.hpp>
#include <memory>
#include <optional>

#include "datatypes.hpp"

namespace colligo::mpi {

/// One operation on one datatype. It works on packed data.
class Reducer {
 public:
  /// Throws if the operation is not defined for the type.
  Reducer(MPI_Op op, MPI_Datatype type);
  Reducer(const Reducer&) = delete;

  const char* name() const { return name_; }

  /// How Colligo's own kernels compute it, if they can.
  struct Native {
    Dtype dtype;
    Op op;
    bool ignores_type;  ///< Whether `dtype` is not the data's, so that ranks must compare signatures.
  };
  const std::optional<Native>& native() const { return native_; }

  /// The bytes of each value that `combine` takes.
  std::size_t element_size() const { return element_size_; }
  /// As `Reduction::Function::combine`. Several threads may call it at once.
  void combine(const void* left, const void* right, void* out, std::size_t count) const;

  using UserFunction = std::function<void(void* in, void* in_out, MPI_Count count, MPI_Datatype type)>;

 private:
  const char* name_ = "user operation";
  MPI_Op op_;
  std::optional<Native> native_;
  std::size_t element_size_ = 0;
  std::shared_ptr<const Datatype> type_;
  std::shared_ptr<const UserFunction> user_function_;
};

}  // namespace colligo::mpi
