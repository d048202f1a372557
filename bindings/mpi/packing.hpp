// A program's buffers, and the contiguous bytes in which Colligo moves them.
#pragma once

#include <memory>

#include "datatypes.hpp"

namespace colligo::mpi {

/// MPI's triple of an address, a count and a datatype, once it has been checked.
class Data {
 public:
  /// `displacement` is in bytes. As in MPICH, no data needs no datatype.
  Data(const void* buffer, MPI_Count count, MPI_Datatype type, MPI_Aint displacement = 0)
      : type_(datatype_of(count == 0 && type == MPI_DATATYPE_NULL ? MPI_BYTE : type)),
        address_(reinterpret_cast<MPI_Aint>(buffer) + displacement),
        count_(count) {
    const bool overflows = __builtin_mul_overflow(count, type_->size, &bytes_);
    if (count < 0 || overflows) fail(MPI_ERR_COUNT, "the count is {}", count);
    if (bytes_ == 0) return;
    if (!type_->is_committed) fail(MPI_ERR_TYPE, "the datatype has not been committed");
    if (has_address(buffer, in_place_address)) fail(MPI_ERR_BUFFER, "this buffer cannot be MPI_IN_PLACE");
    if (address_ + type_->true_lb == 0) fail(MPI_ERR_BUFFER, "the buffer is null, but the count is {}", count);
  }

  /// `count` elements of an array, from element `first` on.
  static Data part(const void* array, MPI_Count first, MPI_Count count, MPI_Datatype type) {
    return {array, count, type, count != 0 ? first * datatype_of(type)->extent : 0};
  }

  const Datatype& type() const { return *type_; }
  MPI_Aint address() const { return address_; }
  MPI_Count count() const { return count_; }
  std::size_t bytes() const { return static_cast<std::size_t>(bytes_); }

  bool is_contiguous() const { return type_->is_one_run(count_) || bytes_ == 0; }
  /// The first byte of contiguous data.
  std::byte* start() const { return reinterpret_cast<std::byte*>(address_ + type_->true_lb); }

  void pack(std::byte* to) const;
  /// Fills the first `bytes` of the data.
  void unpack(const std::byte* from, std::size_t bytes) const;

 private:
  std::shared_ptr<const Datatype> type_;
  MPI_Aint address_;  // An integer, since MPI_BOTTOM is null.
  MPI_Count count_;
  MPI_Count bytes_ = 0;
};

/// As the methods of `Data`, for a type whose handle the program may have freed.
[[gnu::noinline]] void pack(const Datatype& type, MPI_Aint address, MPI_Count count, std::byte* to);
[[gnu::noinline]] void unpack(const Datatype& type, MPI_Aint address, const std::byte* from, std::size_t bytes);

/// `Data` as contiguous bytes: its own if it is contiguous, and otherwise a packed copy.
class Staging {
 public:
  explicit Staging(Data data, bool always_copy = false) : data_(std::move(data)) {
    if (always_copy || !data_.is_contiguous()) copy_ = std::make_unique_for_overwrite<std::byte[]>(data_.bytes());
  }

  const Data& data() const { return data_; }
  bool is_copy() const { return copy_ != nullptr; }
  Buffer buffer() const { return {is_copy() ? copy_.get() : data_.start(), data_.bytes(), Dtype::bytes}; }

  /// Before `buffer` is read.
  void load() const {
    if (is_copy()) data_.pack(copy_.get());
  }
  /// After the first `bytes` of `buffer` have been written.
  void store(std::size_t bytes) const {
    if (is_copy()) data_.unpack(copy_.get(), bytes);
  }

 private:
  Data data_;
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace colligo::mpi
