// Messages and requests, on any number of ranks.
#include <pthread.h>
#include <unistd.h>

#include "check.h"

static const int counts[] = {0, 1, 9, 3000, 300000};  // The last is too long to be buffered.

static int count_in(MPI_Status* status, MPI_Datatype type) {
  int count;
  MPI_Get_count(status, type, &count);
  return count;
}

static void every_send_mode(void) {
  int (*blocking[])(const void*, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
  int (*started[])(const void*, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request*) = {
      MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend, MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
  int capacity = 4 << 20;
  void *buffer = malloc(capacity), *detached;
  MPI_Buffer_attach(buffer, capacity);
  FOR(c, LENGTH(counts)) FOR(mode, 12) {
    int *sent = values(rank, counts[c]), *got = blank(counts[c] + 1);
    MPI_Request receiving, sending = MPI_REQUEST_NULL;
    MPI_Status status;
    MPI_Irecv(got, counts[c] + 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receiving);
    MPI_Barrier(WORLD);
    if (mode < 4) blocking[mode](sent, counts[c], MPI_INT, next, mode, WORLD);
    if (mode >= 4) started[mode - 4](sent, counts[c], MPI_INT, next, mode, WORLD, &sending);
    if (mode >= 8) MPI_Start(&sending);
    MPI_Wait(&sending, MPI_STATUS_IGNORE);
    memset(sent, 0, sizeof(int) * counts[c]);
    MPI_Wait(&receiving, &status);
    CHECK(holds(got, previous, 0, counts[c]) && got[counts[c]] == -1 && receiving == MPI_REQUEST_NULL);
    CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == mode && count_in(&status, MPI_INT) == counts[c]);
    CHECK((sending == MPI_REQUEST_NULL) == (mode < 8));
    if (mode >= 8) MPI_Request_free(&sending);
    free(sent), free(got);
  }
  MPI_Buffer_detach(&detached, &capacity);
  CHECK(detached == buffer && capacity == 4 << 20);
}

static void buffered_sends_need_no_receive(void) {
  int capacity = 4 << 20, *sent = values(rank, 300000), *got = blank(300000);
  void* buffer = malloc(capacity);
  MPI_Buffer_attach(buffer, capacity);
  MPI_Bsend(sent, 300000, MPI_INT, next, 0, WORLD);
  memset(sent, 0, sizeof(int) * 300000);
  MPI_Barrier(WORLD);
  MPI_Recv(got, 300000, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
  CHECK(holds(got, previous, 0, 300000));
  MPI_Buffer_detach(&buffer, &capacity);
}

static void synchronous_sends_wait(void) {
  int one = value(rank, 0), done;
  MPI_Request request;
  MPI_Issend(&one, 1, MPI_INT, next, 0, WORLD, &request);
  MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Barrier(WORLD);
  MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  CHECK(!done);
  MPI_Barrier(WORLD);
  MPI_Recv(&done, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(done == value(previous, 0));
}

static void short_sends_stay_buffered(void) {
  FOR(i, 20000) {
    int one = value(rank, i);
    MPI_Request request = MPI_REQUEST_NULL;
    i % 2 ? MPI_Send(&one, 1, MPI_INT, next, i % 5, WORLD) : MPI_Isend(&one, 1, MPI_INT, next, i % 5, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  }
  FOR(i, 20000) {
    int one;
    MPI_Recv(&one, 1, MPI_INT, previous, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    CHECK(one == value(previous, i));
  }
}

static void strided_and_partial(void) {
  MPI_Datatype spaced = spaced_int();
  FOR(c, LENGTH(counts)) {
    int count = counts[c], *sent = values(rank, 2 * count), *got = blank(2 * count + 4);
    MPI_Request requests[2];
    MPI_Datatype copy;
    MPI_Type_dup(spaced, &copy);
    MPI_Irecv(got, count + 2, copy, previous, 0, WORLD, &requests[0]);
    MPI_Isend(sent, count, copy, next, 0, WORLD, &requests[1]);
    MPI_Type_free(&copy);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    FOR(i, 2 * count + 4) CHECK(got[i] == (i % 2 == 0 && i < 2 * count ? value(previous, i) : -1));
    MPI_Sendrecv_replace(sent, count, spaced, next, 1, previous, 1, WORLD, MPI_STATUS_IGNORE);
    FOR(i, 2 * count) CHECK(sent[i] == value(i % 2 == 0 ? previous : rank, i));
  }
}

static void matching_signatures(void) {
  struct { int number; double weight; } records[3] = {{rank, 0.5}, {rank + 1, 1.5}, {0, 0}}, got[3] = {{0, 0}};
  MPI_Datatype record, two, types[] = {MPI_INT, MPI_DOUBLE};
  MPI_Status status;
  int elements;
  MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, types, &record);
  MPI_Type_contiguous(2, record, &two);
  MPI_Type_commit(&record), MPI_Type_commit(&two);
  MPI_Sendrecv(records, 1, two, next, 0, got, 3, record, previous, 0, WORLD, &status);
  CHECK(got[1].number == previous + 1 && got[1].weight == 1.5 && count_in(&status, record) == 2);
  MPI_Sendrecv(&size, 1, MPI_UNSIGNED, next, 0, got, 3, record, previous, 0, WORLD, &status);
  MPI_Get_elements(&status, record, &elements);
  CHECK(got[0].number == size && elements == 1 && count_in(&status, record) == MPI_UNDEFINED);
  MPI_Sendrecv(records, 2, record, next, 0, got, sizeof got, MPI_PACKED, previous, 0, WORLD, &status);
  CHECK(count_in(&status, MPI_PACKED) == 24);
}

static void probes(void) {
  FOR(c, LENGTH(counts)) {
    int count = counts[c], *sent[3], *got = blank(count), flag = 0;
    MPI_Request sends[3], request;
    MPI_Message first, second;
    MPI_Status status;
    FOR(i, 3) MPI_Isend(sent[i] = values(rank + i, count), count, MPI_INT, next, 5, WORLD, &sends[i]);
    MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == 5 && count_in(&status, MPI_INT) == count);
    MPI_Mprobe(previous, 5, WORLD, &first, &status);
    while (!flag) MPI_Improbe(previous, MPI_ANY_TAG, WORLD, &flag, &second, &status);
    MPI_Recv(got, count, MPI_INT, previous, 5, WORLD, MPI_STATUS_IGNORE);
    CHECK(holds(got, previous + 2, 0, count));
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, &status);
    CHECK(!flag);
    MPI_Imrecv(got, count, MPI_INT, &second, &request);
    MPI_Wait(&request, &status);
    CHECK(holds(got, previous + 1, 0, count) && status.MPI_TAG == 5);
    MPI_Mrecv(got, count, MPI_INT, &first, &status);
    CHECK(holds(got, previous, 0, count) && first == MPI_MESSAGE_NULL && status.MPI_SOURCE == previous);
    MPI_Waitall(3, sends, MPI_STATUSES_IGNORE);
    MPI_Barrier(WORLD);
  }
}

static void cancelling(void) {
  int got = -1, cancelled;
  MPI_Comm copy;
  MPI_Request request;
  MPI_Status status;
  MPI_Comm_dup(WORLD, &copy);
  MPI_Recv_init(&got, 1, MPI_INT, MPI_ANY_SOURCE, 3, copy, &request);
  FOR(round, 3) {
    MPI_Start(&request);
    if (round == 1) MPI_Ssend(&rank, 1, MPI_INT, next, 3, copy), MPI_Barrier(copy);
    if (round == 2 && rank == 0) usleep(200000);  // The others free the communicator meanwhile.
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled == (round != 1) && got == (round == 0 ? -1 : previous));
    if (round < 2) MPI_Barrier(copy);
  }
  MPI_Request_free(&request);
  MPI_Comm_free(&copy);
}

static void cancelling_sends(void) {
  int *sent = values(rank, 300000), flag;
  MPI_Request request;
  MPI_Status status;
  FOR(i, 2) {
    i ? MPI_Isend(sent, 300000, MPI_INT, next, 0, WORLD, &request) : MPI_Issend(sent, 1, MPI_INT, next, 0, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);
  }
  MPI_Barrier(WORLD);
  MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, &status);
  CHECK(!flag);
}

static void waits_and_tests(void) {
  FOR(way, 5) {
    enum { n = 6 };
    int got[n], indices[2 * n + 1], *sent = values(rank, n), left = 2 * n;
    MPI_Request requests[2 * n + 1];
    MPI_Status statuses[2 * n + 1];
    requests[2 * n] = MPI_REQUEST_NULL;
    FOR(i, n) MPI_Irecv(&got[i], 1, MPI_INT, previous, i, WORLD, &requests[i]);
    for (int i = n - 1; i >= 0; --i) MPI_Issend(&sent[i], 1, MPI_INT, next, i, WORLD, &requests[n + i]);
    while (left > 0) {
      int done = 1;
      if (way == 0) MPI_Waitany(LENGTH(requests), requests, indices, statuses);
      if (way == 1) MPI_Testany(LENGTH(requests), requests, indices, &done, statuses);
      if (way == 2) MPI_Waitsome(LENGTH(requests), requests, &done, indices, statuses);
      if (way == 3) MPI_Testsome(LENGTH(requests), requests, &done, indices, statuses);
      if (way == 4) {
        MPI_Testall(LENGTH(requests), requests, &done, statuses);
        done *= 2 * n;
        FOR(i, done) indices[i] = i;
      }
      FOR(i, done) {
        int index = indices[i];
        CHECK(requests[index] == MPI_REQUEST_NULL);
        CHECK(index >= n || (statuses[i].MPI_TAG == index && got[index] == value(previous, index)));
      }
      left -= done;
    }
    MPI_Waitany(LENGTH(requests), requests, indices, statuses);
    MPI_Waitsome(LENGTH(requests), requests, &left, indices + 1, statuses);
    CHECK(indices[0] == MPI_UNDEFINED && left == MPI_UNDEFINED);
  }
}

static void requests_outlive_their_handles(void) {
  int *sent = values(rank, 300000), *got = blank(300000), done = 0;
  MPI_Comm copy;
  MPI_Request sending, receiving;
  MPI_Comm_dup(WORLD, &copy);
  MPI_Isend(sent, 300000, MPI_INT, next, 0, copy, &sending);
  MPI_Request_free(&sending);
  MPI_Irecv(got, 300000, MPI_INT, previous, 0, copy, &receiving);
  MPI_Comm_free(&copy);
  while (!done) MPI_Request_get_status(receiving, &done, MPI_STATUS_IGNORE);
  CHECK(holds(got, previous, 0, 300000) && receiving != MPI_REQUEST_NULL);
  MPI_Wait(&receiving, MPI_STATUS_IGNORE);
}

static void no_process(void) {
  int one = 5;
  MPI_Status status;
  MPI_Sendrecv(&one, 1, MPI_INT, MPI_PROC_NULL, 0, &rank, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
  CHECK(status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG && count_in(&status, MPI_INT) == 0);
}

static void truncation_returns(void) {
  MPI_Comm copy;
  MPI_Comm_dup(WORLD, &copy);
  MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN);
  for (int count = 9; count <= 300000; count *= 180) {
    int *sent = values(rank, count), *got = blank(count);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Isend(sent, count, MPI_INT, next, 0, copy, &requests[0]);
    MPI_Irecv(got, count - 1, MPI_INT, previous, 0, copy, &requests[1]);
    CHECK(class_of(MPI_Waitall(2, requests, statuses)) == MPI_ERR_IN_STATUS);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE);
    CHECK(holds(got, previous, 0, count - 1) && got[count - 1] == -1);
  }
  CHECK(class_of(MPI_Send(&rank, 1, MPI_INT, size, 0, copy)) == MPI_ERR_RANK);
  CHECK(class_of(MPI_Send(&rank, -1, MPI_INT, 0, 0, copy)) == MPI_ERR_COUNT);
  CHECK(class_of(MPI_Send(&rank, 1, MPI_INT, 0, -5, copy)) == MPI_ERR_TAG);
  CHECK(class_of(MPI_Send(&rank, 1, MPI_DATATYPE_NULL, 0, 0, copy)) == MPI_ERR_TYPE);
  CHECK(class_of(MPI_Send(NULL, 1, MPI_INT, 0, 0, copy)) == MPI_ERR_BUFFER);
  CHECK(class_of(MPI_Bsend(&rank, 1, MPI_INT, 0, 0, copy)) == MPI_ERR_BUFFER);
  MPI_Barrier(copy);
  MPI_Comm_free(&copy);
}

static void large_counts(void) {
  int *sent = values(rank, 5), *got = blank(5);
  MPI_Count count, beyond_int = ((MPI_Count)7 << 60) + 5;
  MPI_Status status;
  MPI_Sendrecv_c(sent, 5, MPI_INT, next, 0, got, 5, MPI_INT, previous, 0, WORLD, &status);
  CHECK(holds(got, previous, 0, 5));
  MPI_Status_set_elements_x(&status, MPI_BYTE, beyond_int);
  MPI_Get_count_c(&status, MPI_BYTE, &count);
  CHECK(count == beyond_int && count_in(&status, MPI_BYTE) == MPI_UNDEFINED);
}

static void* exchange_on_thread(void* argument) {
  MPI_Comm own = *(MPI_Comm*)argument, copy;
  FOR(i, 200) {
    int sent = value(rank, i), got, sum, tag = (int)((MPI_Aint)argument / sizeof own % 4);
    MPI_Request requests[2];
    MPI_Irecv(&got, 1, MPI_INT, previous, tag, WORLD, &requests[0]);
    MPI_Issend(&sent, 1, MPI_INT, next, tag, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(got == value(previous, i));
    if (i % 50 != 0) continue;
    MPI_Comm_dup(own, &copy);
    MPI_Allreduce(&i, &sum, 1, MPI_INT, MPI_SUM, copy);
    CHECK(sum == i * size);
    MPI_Comm_free(&copy);
  }
  return NULL;
}

static void threads(void) {
  _Alignas(16) MPI_Comm own[4];
  pthread_t all[4];
  FOR(i, 4) MPI_Comm_dup(WORLD, &own[i]);
  FOR(i, 4) pthread_create(&all[i], NULL, exchange_on_thread, &own[i]);
  FOR(i, 4) pthread_join(all[i], NULL);
}

static void* cancel_later(void* request) { return usleep(700000), MPI_Cancel(request), NULL; }

static void cancel_during_the_wait(int source, MPI_Comm comm) {
  int cancelled;
  pthread_t thread;
  MPI_Request request, copy;
  MPI_Status status;
  MPI_Irecv(NULL, 0, MPI_DATATYPE_NULL, source, 0, comm, &request);
  copy = request;
  pthread_create(&thread, NULL, cancel_later, &copy);
  MPI_Wait(&request, &status);
  pthread_join(thread, NULL);
  MPI_Test_cancelled(&status, &cancelled);
  CHECK(cancelled);
}

static void cancelling_from_another_thread(void) {
  MPI_Comm copy;
  cancel_during_the_wait(MPI_ANY_SOURCE, WORLD);

  // The other ranks free this communicator at once, so only the thread can end the waits.
  MPI_Comm_dup(WORLD, &copy);
  if (rank == 0) cancel_during_the_wait(MPI_ANY_SOURCE, copy), cancel_during_the_wait(next, copy);
  MPI_Comm_free(&copy);
}

// The cancellation comes first, since the destination frees the communicator only after the message that follows it.
static void cancelling_a_send_before_its_destination_leaves(void) {
  for (int round = 0; size > 1 && round < 500; ++round) {
    int cancelled;
    MPI_Comm copy;
    MPI_Request request;
    MPI_Status status;
    MPI_Comm_dup(WORLD, &copy);
    if (rank == 0) {
      MPI_Issend(&round, 1, MPI_INT, 1, 0, copy, &request);
      MPI_Cancel(&request);
      MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
      MPI_Wait(&request, &status);
      MPI_Test_cancelled(&status, &cancelled);
      CHECK(cancelled);
    }
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Comm_free(&copy);
  }
}

enum Event { MESSAGE, MESSAGE_ELSEWHERE, BARRIER };

// Rank 0 has a receive posted for each worker, and the workers free the communicator. MPI_Waitany has one more request,
// which the last worker completes after a while.
static void wait_for_any_while_ranks_leave(enum Event event) {
  const int last = size - 1;
  int index, *got = blank(size);
  MPI_Request* requests = malloc(sizeof(MPI_Request) * size);
  MPI_Comm copy;
  MPI_Comm_dup(WORLD, &copy);
  const MPI_Comm comm = event == MESSAGE ? copy : WORLD;
  if (rank > 0 && !(rank == last && event == MESSAGE)) MPI_Comm_free(&copy);
  if (rank == last) usleep(700000);
  if (event == BARRIER) MPI_Ibarrier(WORLD, &requests[last]);
  if (rank == 0) {
    FOR(i, last) MPI_Irecv(&got[i], 1, MPI_INT, i + 1, 0, copy, &requests[i]);
    if (event != BARRIER) MPI_Irecv(&got[last], 1, MPI_INT, last, 1, comm, &requests[last]);
    MPI_Waitany(size, requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == last && (event == BARRIER || got[last] == value(last, 0)));
    usleep(100000);  // The receives also outlast the wait.
    FOR(i, last) MPI_Cancel(&requests[i]);
    MPI_Waitall(last, requests, MPI_STATUSES_IGNORE);
  } else if (event == BARRIER) {
    MPI_Wait(&requests[last], MPI_STATUS_IGNORE);
  } else if (rank == last) {
    MPI_Send(&(int){value(last, 0)}, 1, MPI_INT, 0, 1, comm);
  }
  if (copy != MPI_COMM_NULL) MPI_Comm_free(&copy);
}

static void waiting_for_any_outlasts_ranks_that_leave(void) {
  for (enum Event event = MESSAGE; size > 1 && event <= BARRIER; ++event) wait_for_any_while_ranks_leave(event);
}

static void* send_to_self_later(void* comm) {
  usleep(700000);
  return MPI_Send(&(int){value(rank, 0)}, 1, MPI_INT, rank, 0, *(MPI_Comm*)comm), NULL;
}

static void a_listener_outlasts_all_other_ranks(void) {
  int got;
  pthread_t thread;
  MPI_Comm copy;
  MPI_Comm_dup(WORLD, &copy);
  if (rank == 0) {
    pthread_create(&thread, NULL, send_to_self_later, &copy);
    MPI_Probe(MPI_ANY_SOURCE, 0, copy, MPI_STATUS_IGNORE);
    MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 0, copy, MPI_STATUS_IGNORE);
    pthread_join(thread, NULL);
    CHECK(got == value(0, 0));
  }
  MPI_Comm_free(&copy);
}

static void* free_during_the_call(void* comm) {
  MPI_Recv(NULL, 0, MPI_INT, 0, 1, *(MPI_Comm*)comm, MPI_STATUS_IGNORE);
  MPI_Comm_free(comm);
  return MPI_Send(NULL, 0, MPI_INT, 1, 2, WORLD), NULL;
}

static void a_call_outlasts_the_freeing_of_its_communicator(void) {
  int got;
  pthread_t thread;
  MPI_Comm copy, alias;
  MPI_Comm_dup(WORLD, &copy);
  alias = copy;
  if (rank == 0 && size > 1) {
    // The send to itself tells the thread that the call has begun.
    pthread_create(&thread, NULL, free_during_the_call, &alias);
    MPI_Sendrecv(NULL, 0, MPI_INT, 0, 1, &got, 1, MPI_INT, 1, 0, copy, MPI_STATUS_IGNORE);
    pthread_join(thread, NULL);
    CHECK(got == value(1, 0));
    return;
  }
  if (rank == 1) {
    MPI_Recv(NULL, 0, MPI_INT, 0, 2, WORLD, MPI_STATUS_IGNORE);
    MPI_Send(&(int){value(1, 0)}, 1, MPI_INT, 0, 0, copy);
  }
  MPI_Comm_free(&copy);
}

static int query(void* state, MPI_Status* status) { return status->MPI_TAG = ++*(int*)state, MPI_SUCCESS; }
static int release(void* state) { return *(int*)state += 10, MPI_SUCCESS; }
static int cancel(void* state, int complete) { return (void)state, (void)complete, MPI_SUCCESS; }
static void* complete(void* request) { return usleep(10000), MPI_Grequest_complete(*(MPI_Request*)request), NULL; }

static void generalized_requests(void) {
  int state = 0, index;
  pthread_t thread;
  MPI_Request request, copy;
  MPI_Status status;
  MPI_Grequest_start(query, release, cancel, &state, &request);
  copy = request;
  pthread_create(&thread, NULL, complete, &copy);
  MPI_Waitany(1, &request, &index, &status);
  pthread_join(thread, NULL);
  CHECK(state == 11 && status.MPI_TAG == 1);
}

int main(int argc, char** argv) {
  const struct Case cases[] = {
      CASE(every_send_mode), CASE(buffered_sends_need_no_receive), CASE(synchronous_sends_wait),
      CASE(short_sends_stay_buffered), CASE(strided_and_partial), CASE(matching_signatures), CASE(probes),
      CASE(cancelling), CASE(cancelling_sends), CASE(waits_and_tests), CASE(requests_outlive_their_handles), CASE(no_process),
      CASE(truncation_returns), CASE(large_counts), CASE(threads), CASE(cancelling_from_another_thread),
      CASE(cancelling_a_send_before_its_destination_leaves), CASE(waiting_for_any_outlasts_ranks_that_leave),
      CASE(a_listener_outlasts_all_other_ranks), CASE(a_call_outlasts_the_freeing_of_its_communicator),
      CASE(generalized_requests)};
  return run_cases(cases, LENGTH(cases), MPI_THREAD_MULTIPLE, argc, argv);
}
