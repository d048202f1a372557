// The collectives of a whole communicator. Each is one of Colligo's calls, on the program's memory if that is
// contiguous, and otherwise on packed copies. Data that is only moved travels as bytes, with its signature in the
// label.
#include <colligo/scan.hpp>
#include <cstring>

#include "collective_forms.hpp"
#include "operators.hpp"

namespace colligo::mpi {
namespace {

/// Whether a call reads a buffer, writes it, or both.
enum Use : std::uint8_t { as_scratch = 0, as_input = 1, as_output = 2, in_place = as_input | as_output };

enum class Scan : std::uint8_t { none, inclusive, exclusive };

class Collective {
 public:
  Collective(Function function, Communicator& comm) : comm_(comm) { call.label.function = function.name; }
  Collective(const Collective&) = delete;

  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }

  /// Returns whether this rank is the root.
  bool set_root(int root) {
    if (root < 0 || root >= size()) fail(MPI_ERR_ROOT, "the root is {}, but there are {} ranks", root, size());
    call.root = root;
    return root == rank();
  }

  /// Takes the call's type for errors, and its signature, from `data`. An empty call matches any type.
  void describe(const Data& data, bool may_be_empty = true) {
    call.label.type = data.type().label;
    call.label.signature = may_be_empty && data.bytes() == 0 ? Signature::wildcard : data.type().code;
  }

  /// The contiguous bytes that stand for `data` in the call.
  Buffer stage(const Data& data, Use use, bool always_copy = false) {
    if (data.is_contiguous() && !always_copy) return {data.start(), data.bytes(), Dtype::bytes};
    return stage_copy(data, use);
  }

  /// Plans a reduction of `input`, which holds elements of `type`. This rank's `output` is at `offset` in the result.
  /// `block_bytes` divides the input of a reduce_scatter, unless its blocks are equal.
  void reduce(Buffer input, Buffer output, MPI_Datatype type, MPI_Op op, Scan scan = Scan::none, std::size_t offset = 0,
              std::vector<std::size_t> block_bytes = {});

  void run() {
    load();
    if (scan_ == Scan::none) {
      group().run(call);
    } else {
      colligo::scan(group(), call.output.flat, call.input.flat, call.reduction, scan_options());
    }
    store();
  }
  void start() {
    load();
    work_ = scan_ == Scan::none
                ? group().start(call)
                : scan_async(group(), call.output.flat, call.input.flat, call.reduction, scan_options());
  }
  const Work* pending() const { return work_.test() ? nullptr : &work_; }
  void finish(MPI_Status&) const {
    work_.wait();
    store();
  }
  bool unpacks_in_finish() const { return !copies_.empty() || fold_; }

  [[gnu::noinline]] void refuse(const std::string& reason) const {
    comm_.group().start({.kind = call.kind, .refusal = reason, .label = {call.label.function}});
  }

  /// A group's collectives pair up in order, so a persistent one gets a group of its own.
  void make_persistent() {
    const Function function{"a persistent collective"};
    synchronize(function, comm_);
    own_group_ = comm_.group().new_group(all_ranks_of(comm_), {.name = comm_.name_child(function)});
  }

  Call call;

 private:
  /// The reduction of elements that are too long for Colligo's own: the inputs are gathered, and folded here.
  struct Fold {
    std::vector<std::byte> inputs;
    Buffer output;
    std::size_t offset;
    int terms;
  };

  const Group& group() const { return own_group_ ? *own_group_ : comm_.group(); }
  ScanOptions scan_options() const { return {.exclusive = scan_ == Scan::exclusive, .function = call.label.function}; }

  [[gnu::noinline]] Buffer stage_copy(const Data& data, Use use) {
    return copies_.emplace_back(Staging(data, true), use).first.buffer();
  }

  void load() const {
    for (const auto& [copy, use] : copies_) {
      if ((use & as_input) != 0) copy.load();
    }
  }

  void store() const {
    if (fold_) fold();
    for (const auto& [copy, use] : copies_) {
      if ((use & as_output) != 0) copy.store(copy.data().bytes());
    }
  }

  [[gnu::noinline]] void plan_fold(Buffer input, Buffer output, Scan scan, std::size_t offset);
  [[gnu::noinline]] void fold() const;

  Communicator& comm_;
  std::vector<std::pair<Staging, Use>> copies_;
  std::optional<Reducer> reducer_;
  std::optional<Reduction::Function> function_;
  std::unique_ptr<Fold> fold_;
  Scan scan_ = Scan::none;
  std::optional<Group> own_group_;
  Work work_;
};

void Collective::reduce(Buffer input, Buffer output, MPI_Datatype type, MPI_Op op, Scan scan, std::size_t offset,
                        std::vector<std::size_t> block_bytes) {
  constexpr std::size_t longest_custom_element = 256;
  const Reducer& reducer = reducer_.emplace(op, type);
  call.label.op = reducer.name();
  if (const std::optional<Reducer::Native>& native = reducer.native()) {
    const int shift = std::countr_zero(size_of(native->dtype));
    input = {input.data, input.count >> shift, native->dtype};
    output = {output.data, output.count >> shift, native->dtype};
    for (std::size_t& bytes : block_bytes) bytes >>= shift;
    call.reduction.op = native->op;
    if (!native->ignores_type) call.label.signature = Signature::wildcard;
  } else if (reducer.element_size() <= longest_custom_element) {
    const auto combine = [&reducer](const void* left, const void* right, void* out, std::size_t count) {
      reducer.combine(left, right, out, count);
    };
    call.reduction.op = Op::custom;
    call.reduction.function = {std::shared_ptr<void>(),
                               &function_.emplace(combine, reducer.element_size(), reducer.name())};
  } else {
    return plan_fold(input, output, scan, offset);
  }
  scan_ = scan;
  call.output.flat = output;
  call.input.flat = input;
  if (!block_bytes.empty()) call.input = {input, block_bytes};
}

void Collective::plan_fold(Buffer input, Buffer output, Scan scan, std::size_t offset) {
  const bool gets_inputs = call.kind != Kind::reduce || call.root == rank();
  const int terms = !gets_inputs ? 0 : scan == Scan::none ? size() : scan == Scan::inclusive ? rank() + 1 : rank();
  fold_ = std::make_unique<Fold>(
      Fold{std::vector<std::byte>(gets_inputs ? input.count * size() : 0), output, offset, terms});
  call.kind = call.kind == Kind::reduce ? Kind::gather : Kind::all_gather;
  call.output = fold_->inputs;
  call.input = input;
}

void Collective::fold() const {
  const auto& [inputs, output, offset, terms] = *fold_;
  for (int term = 0; term < terms && output.count > 0; ++term) {
    const std::byte* const next = &inputs[term * call.input.flat.count + offset];
    if (term == 0) std::memcpy(output.data, next, output.count);
    if (term > 0) reducer_->combine(output.data, next, output.data, output.count / reducer_->element_size());
  }
}

bool is_in_place(const void* buffer) { return has_address(buffer, in_place_address); }

[[noreturn, gnu::noinline]] void fail_for_own_block(const Data& sent, const Data& received, bool types_match) {
  const auto text = [](const Data& data) {
    return fmt::format("{}[{}]", data.type().label->name, data.bytes() / data.type().label->size);
  };
  fail(!types_match                      ? MPI_ERR_TYPE
       : sent.bytes() > received.bytes() ? MPI_ERR_TRUNCATE
                                         : MPI_ERR_COUNT,
       "this rank's own block is sent as {}, but received as {}", text(sent), text(received));
}

/// Checks the block that a rank sends to itself.
void check_own_block(const Data& sent, const Data& received) {
  const bool types_match = sent.bytes() == 0 || codes_match(sent.type().code, received.type().code);
  if (!types_match || sent.bytes() != received.bytes()) fail_for_own_block(sent, received, types_match);
}

/// The side of a collective that has a block for each rank, and the blocks are equal and lie end to end.
struct EqualBlocks {
  Data own(const Collective& collective) const { return Data::part(buffer, collective.rank() * count, count, type); }
  Blocks stage(Collective& collective, Use use) const {
    return collective.stage({buffer, count * collective.size(), type}, use);
  }
  static constexpr bool may_be_empty = true;

  const void* buffer;
  MPI_Count count;
  MPI_Datatype type;
};

/// The same for the "v" and "w" forms. Even if this rank's own block is empty, its type stands for those of the others.
struct UnequalBlocks {
  Data own(const Collective& collective) const { return list[collective.rank()]; }
  Blocks stage(Collective& collective, Use use) const {
    Blocks blocks;
    blocks.list.resize(collective.size());
    for (int rank = 0; rank < collective.size(); ++rank) blocks.list[rank] = collective.stage(list[rank], use);
    return blocks;
  }
  static constexpr bool may_be_empty = false;

  BlockList list;
};

ConstBlocks read_only(const Blocks& blocks) {
  ConstBlocks result(blocks.flat);
  result.list.assign(blocks.list.begin(), blocks.list.end());
  return result;
}

/// Plans a gather or an all_gather, or with `blocks_are_input` a scatter. `blocks` counts only if this rank
/// `has_blocks`.
template <bool blocks_are_input, class Side>
void plan_one_and_many(Collective& collective, const void* buffer, MPI_Count count, MPI_Datatype type, bool has_blocks,
                       const Side& side) {
  constexpr Use use_of_blocks = blocks_are_input ? as_input : as_output;
  constexpr Use use_of_single = blocks_are_input ? as_output : as_input;
  Blocks blocks;
  Buffer single;
  if (!has_blocks) {
    const Data data(buffer, count, type);
    collective.describe(data, Side::may_be_empty);
    single = collective.stage(data, use_of_single);
  } else if (const Data own = side.own(collective); is_in_place(buffer)) {
    collective.describe(own, Side::may_be_empty);
    blocks = side.stage(collective, blocks_are_input ? as_input : in_place);
    single = blocks.block(collective.rank(), collective.size());
  } else {
    const Data data(buffer, count, type);
    blocks_are_input ? check_own_block(own, data) : check_own_block(data, own);
    collective.describe(own, Side::may_be_empty);
    blocks = side.stage(collective, use_of_blocks);
    single = collective.stage(data, use_of_single);
  }
  if constexpr (blocks_are_input) {
    collective.call.input = read_only(blocks);
    collective.call.output.flat = single;
  } else {
    collective.call.input.flat = single;
    collective.call.output = std::move(blocks);
  }
}

void barrier(Collective&) {}

void bcast(Collective& collective, void* buffer, Count count, MPI_Datatype type, int root) {
  collective.call.kind = Kind::broadcast;
  const Data data(buffer, count, type);
  collective.describe(data);
  collective.call.output.flat = collective.stage(data, collective.set_root(root) ? as_input : as_output);
}

void gather(Collective& collective, const void* sent, Count send_count, MPI_Datatype send_type, void* received,
            Count receive_count, MPI_Datatype receive_type, int root) {
  collective.call.kind = Kind::gather;
  plan_one_and_many<false>(collective, sent, send_count, send_type, collective.set_root(root),
                           EqualBlocks{received, receive_count, receive_type});
}

void gatherv(Collective& collective, const void* sent, Count send_count, MPI_Datatype send_type, void* received,
             Counts counts, Counts displacements, MPI_Datatype receive_type, int root) {
  collective.call.kind = Kind::gather;
  plan_one_and_many<false>(collective, sent, send_count, send_type, collective.set_root(root),
                           UnequalBlocks{{received, counts, displacements, receive_type}});
}

void allgather(Collective& collective, const void* sent, Count send_count, MPI_Datatype send_type, void* received,
               Count receive_count, MPI_Datatype receive_type) {
  collective.call.kind = Kind::all_gather;
  plan_one_and_many<false>(collective, sent, send_count, send_type, true,
                           EqualBlocks{received, receive_count, receive_type});
}

void allgatherv(Collective& collective, const void* sent, Count send_count, MPI_Datatype send_type, void* received,
                Counts counts, Counts displacements, MPI_Datatype receive_type) {
  collective.call.kind = Kind::all_gather;
  plan_one_and_many<false>(collective, sent, send_count, send_type, true,
                           UnequalBlocks{{received, counts, displacements, receive_type}});
}

void scatter(Collective& collective, const void* sent, Count send_count, MPI_Datatype send_type, void* received,
             Count receive_count, MPI_Datatype receive_type, int root) {
  collective.call.kind = Kind::scatter;
  plan_one_and_many<true>(collective, received, receive_count, receive_type, collective.set_root(root),
                          EqualBlocks{sent, send_count, send_type});
}

void scatterv(Collective& collective, const void* sent, Counts counts, Counts displacements, MPI_Datatype send_type,
              void* received, Count receive_count, MPI_Datatype receive_type, int root) {
  collective.call.kind = Kind::scatter;
  plan_one_and_many<true>(collective, received, receive_count, receive_type, collective.set_root(root),
                          UnequalBlocks{{sent, counts, displacements, send_type}});
}

template <class Side>
void plan_all_to_all(Collective& collective, bool replaces, const Side& sent, const Side& received) {
  Call& call = collective.call;
  call.kind = Kind::all_to_all;
  const Data own = received.own(collective);
  collective.describe(own, Side::may_be_empty);
  if (!replaces) {
    const Data own_sent = sent.own(collective);
    check_own_block(own_sent, own);
    // The label has one signature, which must hold for both directions.
    if (own_sent.type().code != own.type().code) call.label.signature = Signature::wildcard;
  }
  call.output = received.stage(collective, replaces ? in_place : as_output);
  call.input = replaces ? read_only(call.output) : read_only(sent.stage(collective, as_input));
}

void alltoall(Collective& collective, const void* sent, Count send_count, MPI_Datatype send_type, void* received,
              Count receive_count, MPI_Datatype receive_type) {
  plan_all_to_all(collective, is_in_place(sent), EqualBlocks{sent, send_count, send_type},
                  EqualBlocks{received, receive_count, receive_type});
}

/// The "v" and the "w" form.
template <class Types>
void alltoall_of(Collective& collective, const void* sent, Counts send_counts, Counts send_displacements,
                 Types send_types, void* received, Counts receive_counts, Counts receive_displacements,
                 Types receive_types) {
  plan_all_to_all(collective, is_in_place(sent), UnequalBlocks{{sent, send_counts, send_displacements, send_types}},
                  UnequalBlocks{{received, receive_counts, receive_displacements, receive_types}});
  // In the "w" form each pair of ranks has its own type, so only the lengths are compared.
  if (std::is_pointer_v<Types>) collective.call.label.signature = Signature::wildcard;
}

/// Plans a reduction whose result is as long as its input, and goes to this rank if it `gets_result`.
void plan_whole_reduction(Collective& collective, const void* sent, void* received, MPI_Count count, MPI_Datatype type,
                          MPI_Op op, bool gets_result, Scan scan = Scan::none) {
  const bool replaces = is_in_place(sent) && (gets_result || scan != Scan::none);
  const Data data(replaces ? received : sent, count, type);
  collective.describe(data);
  const Buffer input = collective.stage(data, replaces && gets_result ? in_place : as_input);
  // Rank 0 of an exclusive scan has no result, but Colligo's scan writes one. It goes to a copy that is never stored.
  const Buffer output = gets_result          ? replaces ? input : collective.stage({received, count, type}, as_output)
                                 : scan != Scan::none ? collective.stage(data, as_scratch, true)
                                             : Buffer();
  collective.reduce(input, output, type, op, scan);
}

void reduce(Collective& collective, const void* sent, void* received, Count count, MPI_Datatype type, MPI_Op op,
            int root) {
  collective.call.kind = Kind::reduce;
  plan_whole_reduction(collective, sent, received, count, type, op, collective.set_root(root));
}

template <Scan scan>
void allreduce(Collective& collective, const void* sent, void* received, Count count, MPI_Datatype type, MPI_Op op) {
  collective.call.kind = Kind::all_reduce;
  plan_whole_reduction(collective, sent, received, count, type, op, scan != Scan::exclusive || collective.rank() > 0,
                       scan);
}

/// Of `total` elements, this rank gets `own` from `first` on.
void plan_reduce_scatter(Collective& collective, const void* sent, void* received, MPI_Count total, MPI_Count first,
                         MPI_Count own, MPI_Datatype type, MPI_Op op, std::vector<std::size_t> block_bytes = {}) {
  collective.call.kind = Kind::reduce_scatter;
  const Data data(is_in_place(sent) ? received : sent, total, type);
  collective.describe(data);
  // In place, the result goes to the start of the buffer, where Colligo expects another rank's block.
  const Buffer output = collective.stage({received, own, type}, as_output, is_in_place(sent) && first > 0);
  collective.reduce(collective.stage(data, as_input), output, type, op, Scan::none, first * data.type().size,
                    std::move(block_bytes));
}

void reduce_scatter_block(Collective& collective, const void* sent, void* received, Count count, MPI_Datatype type,
                          MPI_Op op) {
  plan_reduce_scatter(collective, sent, received, count * collective.size(), count * collective.rank(), count, type,
                      op);
}

void reduce_scatter(Collective& collective, const void* sent, void* received, Counts counts, MPI_Datatype type,
                    MPI_Op op) {
  std::vector<std::size_t> block_bytes(collective.size());
  MPI_Count first = 0;
  MPI_Count total = 0;
  for (int rank = 0; rank < collective.size(); total += counts[rank++]) {
    if (counts[rank] < 0) fail(MPI_ERR_COUNT, "the count for rank {} is {}", rank, counts[rank]);
    if (rank == collective.rank()) first = total;
    block_bytes[rank] = counts[rank] * datatype_of(type)->size;
  }
  plan_reduce_scatter(collective, sent, received, total, first, counts[collective.rank()], type, op,
                      std::move(block_bytes));
}

}  // namespace

void define_collectives(Functions& functions) {
  add_collective<barrier>(functions, "Barrier");
  add_collective<bcast>(functions, "Bcast");
  add_collective<gather>(functions, "Gather");
  add_collective<gatherv>(functions, "Gatherv");
  add_collective<allgather>(functions, "Allgather");
  add_collective<allgatherv>(functions, "Allgatherv");
  add_collective<scatter>(functions, "Scatter");
  add_collective<scatterv>(functions, "Scatterv");
  add_collective<alltoall>(functions, "Alltoall");
  add_collective<alltoall_of<MPI_Datatype>>(functions, "Alltoallv");
  add_collective<alltoall_of<const MPI_Datatype*>>(functions, "Alltoallw");
  add_collective<reduce>(functions, "Reduce");
  add_collective<allreduce<Scan::none>>(functions, "Allreduce");
  add_collective<allreduce<Scan::inclusive>>(functions, "Scan");
  add_collective<allreduce<Scan::exclusive>>(functions, "Exscan");
  add_collective<reduce_scatter_block>(functions, "Reduce_scatter_block");
  add_collective<reduce_scatter>(functions, "Reduce_scatter");
}

}  // namespace colligo::mpi
