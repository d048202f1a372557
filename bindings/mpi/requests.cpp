// The waits and tests, and the rest of a request's life.
#include "requests.hpp"

#include <algorithm>
#include <condition_variable>
#include <thread>

namespace colligo::mpi {
namespace {

HandleTable<std::unique_ptr<Request>, MPI_REQUEST_NULL> requests;

/// Null for MPI_REQUEST_NULL and for `completed_request`.
Request* find_request(MPI_Request handle) {
  if (handle == MPI_REQUEST_NULL || handle == completed_request) return nullptr;
  const auto* const request = requests.find(handle);
  if (request == nullptr) fail_for_handle(MPI_ERR_REQUEST, "request", handle, MPI_REQUEST_NULL);
  return request->get();
}

Request* request_unless_complete(MPI_Request handle) {
  if (handle == MPI_REQUEST_NULL) fail(MPI_ERR_REQUEST, "the request is null");
  return find_request(handle);
}

bool is_active(MPI_Request handle) {
  const Request* const request = find_request(handle);
  return request != nullptr ? request->is_active : handle == completed_request;
}

/// Whether a wait would return at once.
bool is_done(MPI_Request handle) {
  Request* const request = find_request(handle);
  return request == nullptr || !request->is_active || request->is_finished || request->test();
}

[[gnu::cold, gnu::noinline]] void keep_error(Request& request, const std::exception& error) {
  request.error = std::make_unique<MpiError>(MpiError::from(error));
  request.error->comm = request.comm;
}

/// Waits for an active request, unless it has been finished before.
void finish(Request& request) {
  if (std::exchange(request.is_finished, true)) return;
  try {
    request.finish(request.status);
  } catch (const std::exception& error) {
    keep_error(request, error);
  }
}

/// What becomes of a request whose completion a call reports.
enum class Then : bool { release, keep };

/// Waits for a request, stores its status, and returns its error or null.
std::unique_ptr<MpiError> conclude(MPI_Request& handle, MPI_Status* status, Then then) {
  Request* const request = find_request(handle);
  if (request == nullptr || !request->is_active) {
    if (is_wanted(status)) *status = empty_status;
    if (handle == completed_request && then == Then::release) handle = MPI_REQUEST_NULL;
    return nullptr;
  }
  finish(*request);
  give_status(request->status, status);
  if (then == Then::keep) return request->error ? std::make_unique<MpiError>(*request->error) : nullptr;
  std::unique_ptr<MpiError> error = std::move(request->error);
  request->is_active = false;
  if (!request->is_persistent) requests.remove(std::exchange(handle, MPI_REQUEST_NULL));
  return error;
}

void conclude_one(MPI_Request& handle, MPI_Status* status, Then then) {
  if (const std::unique_ptr<MpiError> error = conclude(handle, status, then)) throw MpiError(*error);
}

/// Concludes requests one after another, for a call that has an array of statuses.
class Conclusions {
 public:
  Conclusions(Function function, MPI_Status* statuses, Then then)
      : function_(function), statuses_(is_wanted(statuses) ? statuses : nullptr), then_(then) {}

  /// After one request has failed, this waits for no other: the program may have to act first.
  void add(MPI_Request& handle) {
    MPI_Status* const status = statuses_ != nullptr ? &statuses_[count_] : nullptr;
    const bool is_pending = first_error_ && !is_done(handle);
    std::unique_ptr<MpiError> error = is_pending ? nullptr : conclude(handle, status, then_);
    if (status != nullptr && (error || first_error_)) {
      for (std::size_t earlier = 0; !first_error_ && earlier < count_; ++earlier)
        statuses_[earlier].MPI_ERROR = MPI_SUCCESS;
      status->MPI_ERROR = is_pending ? MPI_ERR_PENDING : error ? code_for(*error, function_.name) : MPI_SUCCESS;
    }
    if (!first_error_) first_error_ = std::move(error);
    ++count_;
  }

  void throw_if_failed() const {
    if (!first_error_) return;
    // An error that ends the job keeps its class, since nobody will read the statuses.
    if (!is_fatal(first_error_->comm->errhandler)) first_error_->error_class = MPI_ERR_IN_STATUS;
    throw MpiError(*first_error_);
  }

 private:
  Function function_;
  MPI_Status* statuses_;
  Then then_;
  std::size_t count_ = 0;
  std::unique_ptr<MpiError> first_error_;
};

using Handles = std::span<MPI_Request>;

/// The index of the first active request that is done: MPI_UNDEFINED if none is active, and nothing if none is done.
std::optional<int> find_done(Handles handles) {
  std::optional<int> result = MPI_UNDEFINED;
  for (int index = 0; index < std::ssize(handles); ++index) {
    if (!is_active(handles[index])) continue;
    if (is_done(handles[index])) return index;
    result.reset();
  }
  return result;
}

/// As `find_done`, but waits.
int wait_for_any(Handles handles) {
  for (;;) {
    if (const std::optional<int> index = find_done(handles)) return *index;
    std::vector<Work> works;
    bool has_all = true;
    for (const MPI_Request handle : handles) {
      if (!is_active(handle)) continue;
      const Work* const work = find_request(handle)->pending();
      if (work != nullptr) works.push_back(*work);
      has_all = has_all && work != nullptr;
    }
    // A request without a call has just completed, or is a generalised one, which can only be polled.
    has_all ? static_cast<void>(wait_any(works)) : std::this_thread::yield();
  }
}

[[gnu::flatten]] void wait_one(MPI_Request& handle, MPI_Status* status) { conclude_one(handle, status, Then::release); }

void test_one(MPI_Request& handle, int& flag, MPI_Status* status) {
  if ((flag = note_poll(is_done(handle))) != 0) wait_one(handle, status);
}

void get_status_of_one(MPI_Request handle, int& flag, MPI_Status* status) {
  if ((flag = note_poll(is_done(handle))) != 0) conclude_one(handle, status, Then::keep);
}

void conclude_at(Handles handles, int index, MPI_Status* status, Then then) {
  MPI_Request none = MPI_REQUEST_NULL;
  conclude_one(index != MPI_UNDEFINED ? handles[index] : none, status, then);
}

void wait_any_of(int count, MPI_Request* given, int& index, MPI_Status* status) {
  const Handles handles = array_of(given, count, "requests");
  index = wait_for_any(handles);
  conclude_at(handles, index, status, Then::release);
}

template <Then then>
void test_any_of(int count, MPI_Request* given, int& index, int& flag, MPI_Status* status) {
  const Handles handles = array_of(given, count, "requests");
  const std::optional<int> done = find_done(handles);
  index = done.value_or(MPI_UNDEFINED);
  if ((flag = note_poll(done.has_value())) != 0) conclude_at(handles, index, status, then);
}

template <Then then>
[[gnu::flatten]] void wait_all_of(Function function, int count, MPI_Request* given, MPI_Status* statuses) {
  Conclusions conclusions(function, statuses, then);
  for (MPI_Request& handle : array_of(given, count, "requests")) conclusions.add(handle);
  conclusions.throw_if_failed();
}

template <Then then>
void test_all_of(Function function, int count, MPI_Request* given, int& flag, MPI_Status* statuses) {
  flag = note_poll(std::ranges::all_of(array_of(given, count, "requests"), is_done));
  if (flag != 0) wait_all_of<then>(function, count, given, statuses);
}

template <Then then>
void test_some_of(Function function, int count, MPI_Request* given, int& done, int* indices, MPI_Status* statuses) {
  const Handles handles = array_of(given, count, "requests");
  done = std::ranges::any_of(handles, is_active) ? 0 : MPI_UNDEFINED;
  Conclusions conclusions(function, statuses, then);
  for (int index = 0; index < count; ++index) {
    if (!is_active(handles[index]) || !is_done(handles[index])) continue;
    required(indices, "array of indices")[done++] = index;
    conclusions.add(handles[index]);
  }
  note_poll(done != 0);
  conclusions.throw_if_failed();
}

void wait_some_of(Function function, int count, MPI_Request* given, int& done, int* indices, MPI_Status* statuses) {
  wait_for_any(array_of(given, count, "requests"));
  test_some_of<Then::release>(function, count, given, done, indices, statuses);
}

void start_persistent(const MPI_Request& handle) {
  Request* const request = request_unless_complete(handle);
  if (request == nullptr || request->is_active) fail(MPI_ERR_REQUEST, "the request is active, or is not persistent");
  try {
    request->start();
  } catch (MpiError& error) {
    error.comm = request->comm;
    throw;
  }
  request->is_active = true;
  request->is_finished = false;
  request->status = empty_status;
}

void start_all(int count, MPI_Request* given) {
  for (const MPI_Request& handle : array_of(given, count, "requests")) start_persistent(handle);
}

void cancel_request(const MPI_Request& handle) {
  Request* const request = request_unless_complete(handle);
  if (request != nullptr && request->is_active) request->cancel();
}

/// Active requests that the program has freed. They are kept until they complete, and their errors go to the handlers.
class FreedRequests {
 public:
  void add(std::unique_ptr<Request> request) {
    std::vector<std::unique_ptr<Request>> done;
    if (request->is_finished || request->test()) {
      done.push_back(std::move(request));
    } else {
      const std::lock_guard lock(mutex_);
      pending_.push_back(std::move(request));
      if (pending_.size() < next_sweep_) return;
      for (std::unique_ptr<Request>& other : pending_) {
        if (other->test()) done.push_back(std::move(other));
      }
      std::erase(pending_, nullptr);
      next_sweep_ = 2 * pending_.size() + 2;
    }
    for (const std::unique_ptr<Request>& one : done) finish(*one);
    for (const std::unique_ptr<Request>& one : done) {
      if (one->error) throw MpiError(*one->error);
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Request>> pending_;
  std::size_t next_sweep_ = 0;
};

FreedRequests& freed_requests = *new FreedRequests;

/// A request whose work the program does itself. It outlives its handle until the program has completed it.
class GeneralizedRequest final : public Request {
 public:
  using Query = int(void* state, MPI_Status* status);
  using Free = int(void* state);
  using Cancel = int(void* state, int is_complete);

  GeneralizedRequest(Query* on_query, Free* on_free, Cancel* on_cancel, void* state)
      : Request(communicator_of(MPI_COMM_SELF)), query_(on_query), free_(on_free), cancel_(on_cancel), state_(state) {}
  ~GeneralizedRequest() override { free_(state_); }

  void start() override {}
  const Work* pending() override { return nullptr; }
  bool test() override {
    const std::lock_guard lock(mutex_);
    return is_complete_;
  }
  void finish(MPI_Status& result) override {
    for (std::unique_lock lock(mutex_); !is_complete_;) completed_.wait(lock);
    check(query_(state_, &result));
  }
  void cancel() override { check(cancel_(state_, test() ? 1 : 0)); }

  /// Returns whether the program has freed it.
  bool complete() {
    const std::lock_guard lock(mutex_);
    is_complete_ = true;
    completed_.notify_all();
    return is_freed_;
  }
  /// Returns whether the program has completed it.
  bool free() {
    const std::lock_guard lock(mutex_);
    is_freed_ = true;
    return is_complete_;
  }

 private:
  static void check(int result) {
    if (result != MPI_SUCCESS) fail(MPI_ERR_OTHER, "a callback of the generalised request returned {}", result);
  }

  Query* query_;
  Free* free_;
  Cancel* cancel_;
  void* state_;
  std::mutex mutex_;
  std::condition_variable completed_;
  bool is_complete_ = false;
  bool is_freed_ = false;
};

void start_generalized(GeneralizedRequest::Query* query, GeneralizedRequest::Free* free,
                       GeneralizedRequest::Cancel* cancel, void* state, MPI_Request& handle) {
  handle = start_request(std::make_unique<GeneralizedRequest>(
      required(query, "query function"), required(free, "free function"), required(cancel, "cancel function"), state));
}

void complete_generalized(MPI_Request handle) {
  auto* const request = dynamic_cast<GeneralizedRequest*>(request_unless_complete(handle));
  if (request == nullptr) fail(MPI_ERR_REQUEST, "the request is not a generalised one");
  if (request->complete()) requests.remove(handle);
}

void free_request(MPI_Request& given) {
  Request* const request = request_unless_complete(given);
  if (request != nullptr && request->unpacks_in_finish() && !is_done(given)) {
    fail(MPI_ERR_UNSUPPORTED_OPERATION, "an active request that receives non-contiguous data cannot be freed");
  }
  const MPI_Request handle = std::exchange(given, MPI_REQUEST_NULL);
  if (auto* const generalized = dynamic_cast<GeneralizedRequest*>(request)) {
    if (generalized->free()) requests.remove(handle);
  } else if (request != nullptr) {
    std::unique_ptr<Request> freed = requests.remove(handle);
    if (freed->is_active) freed_requests.add(std::move(freed));
  }
}

}  // namespace

[[gnu::flatten]] MPI_Request add_active_request(std::unique_ptr<Request> request) {
  request->is_active = true;
  return requests.add(std::move(request));
}

MPI_Request add_persistent_request(std::unique_ptr<Request> request) {
  request->is_persistent = true;
  return requests.add(std::move(request));
}

int note_poll(bool found) {
  constexpr unsigned polls_between_yields = 32;
  thread_local unsigned empty_polls = 0;
  empty_polls = found ? 0 : empty_polls + 1;
  if (!found && empty_polls % polls_between_yields == 0) std::this_thread::yield();
  return found ? 1 : 0;
}

void define_requests(Functions& functions) {
  functions.add<wait_one>("MPI_Wait");
  functions.add<wait_any_of>("MPI_Waitany");
  functions.add<wait_all_of<Then::release>>("MPI_Waitall");
  functions.add<wait_some_of>("MPI_Waitsome");
  functions.add<test_one>("MPI_Test");
  functions.add<test_any_of<Then::release>>("MPI_Testany");
  functions.add<test_all_of<Then::release>>("MPI_Testall");
  functions.add<test_some_of<Then::release>>("MPI_Testsome");
  functions.add<get_status_of_one>("MPI_Request_get_status");
  functions.add<test_any_of<Then::keep>>("MPI_Request_get_status_any");
  functions.add<test_all_of<Then::keep>>("MPI_Request_get_status_all");
  functions.add<test_some_of<Then::keep>>("MPI_Request_get_status_some");
  functions.add<start_persistent>("MPI_Start");
  functions.add<start_all>("MPI_Startall");
  functions.add<cancel_request>("MPI_Cancel");
  functions.add<free_request>("MPI_Request_free");
  functions.add<start_generalized>("MPI_Grequest_start");
  functions.add<complete_generalized>("MPI_Grequest_complete");
}

}  // namespace colligo::mpi
