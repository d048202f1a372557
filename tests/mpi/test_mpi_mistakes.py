"""A wrong program ends with one message, in MPI's words. So do `colligo status` and traces speak."""

import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
from mpi_jobs import COMMAND, PATIENCE, environment, mpiexec, output, run
from waiting import eventually

Programs = Callable[[str], Path]

MISTAKES = {
    "count": [r"ranks 0, 2 +MPI_Bcast MPI_INT\[6\] root 0", r"rank 1 +MPI_Bcast MPI_INT\[5\] root 0"],
    "operation": [r"ranks 0, 2 +MPI_Reduce MPI_INT\[4\] MPI_LAND", r"rank 1 +MPI_Reduce MPI_INT\[4\] MPI_LOR"],
    "sign": [r"rank 1 +MPI_Allreduce MPI_UNSIGNED\[4\] MPI_MAX"],
    "moved_type": [r"ranks 0, 2 +MPI_Bcast MPI_INT\[4\]", r"rank 1 +MPI_Bcast MPI_REAL\[4\]"],
    "gathered_type": [
        "MPI_Gather MPI_LONG root 0: rank 0 gets other types from rank 1, whose call is MPI_Gather MPI_DOUBLE"
    ],
    "gathered_count": ["MPI_Gather MPI_INT root 0: rank 1 sends 12 bytes to rank 0, which expects 8"],
    "own_block": [r"MPI_Allgather on rank 1 of MPI_COMM_WORLD: .* sent as MPI_INT\[2\], but received as MPI_INT\[6\]"],
    "root": ["ranks 0, 2 +MPI_Scatter MPI_INT root 0", "rank 1 +MPI_Scatter MPI_INT root 2"],
    "struct_order": [r"rank 1 +MPI_Bcast mixed-type bytes\[16\] root 0, type signature"],
    "barrier_against_finalize": ["ranks 0, 2 +MPI_Finalize", "rank 1 +MPI_Barrier"],
    "split_against_dup": ["ranks 0, 2 +MPI_Comm_dup", "rank 1 +MPI_Comm_split"],
    "message_type": ["MPI_Sendrecv on rank 2 .* from rank 1 with tag 8 holds MPI_REAL8, but is received as MPI_LONG"],
    "message_struct": ["from rank 1 with tag 8 holds MPI_INT, but is received as a derived datatype"],
    "truncation": [r"from rank 1 with tag 8 has 36 bytes, but the buffer is MPI_INT\[8\].*MPI_ERR_TRUNCATE"],
    "uncommitted": ["MPI_Send on rank 1 of MPI_COMM_WORLD: the datatype has not been committed"],
    "freed_communicator": ["MPI_Barrier on rank 1: .* is no communicator, or has been freed"],
    "source_has_left": ["MPI_Recv on 0 from 1 with tag 0: rank 1 .* has left the group"],
    "all_sources_have_left": [r"MPI_Irecv on 0 from ([12]) with tag 0: rank \1 .* has left the group"],
    "any_source_has_left": ["from any source with tag 0: rank 1 .* has left the group; rank 2 .* has left the group"],
    "tag_beside_a_rank_that_has_left": ["deadlock of ranks 0, 2", "a message from 2 with tag 42 is waiting"],
    "tag_on_another_communicator": ["deadlock of ranks 0, 2", "a message from 2 with tag 42 is waiting"],
    "tag": ["deadlock", "MPI_Recv on 0 from 1 with tag 41.*a message from 1 with tag 42 is waiting", "MPI_Barrier"],
    "long_sends_first": ["deadlock", "MPI_Send from 2 to 0 with tag 0"],
    "wait_against_other_communicator": ["deadlock", '"MPI_Comm_dup #1 of MPI_COMM_WORLD", MPI_Irecv', "MPI_Iallreduce"],
    "neighbor_count": ["MPI_Neighbor_allgather on rank [02] of MPI_Cart_create #1 .* from rank 1 .* has 4 bytes"],
    "refusal_returns": ["rank 1 +MPI_Bcast refused: the count is -1"],
    "unsupported": ["MPI_File_open on rank .* does not support this function .MPI_ERR_UNSUPPORTED_OPERATION"],
    "dies": ["rank 1 .*SIGKILL"],
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistake(program: Programs, case: str) -> None:
    result = run(*mpiexec(3, program("mistakes.c"), case))
    assert result.returncode != 0
    assert "passed" not in result.stdout
    for pattern in MISTAKES[case]:
        assert re.search(pattern, result.stderr), result.stderr


def test_an_error_that_all_ranks_get_is_printed_once(program: Programs) -> None:
    assert run(*mpiexec(3, program("mistakes.c"), "count")).stderr.count("ranks disagree") == 1


def test_abort_gives_the_job_its_status(program: Programs) -> None:
    result = run(*mpiexec(3, program("mistakes.c"), "aborts"))
    assert result.returncode == 17
    assert result.stderr.count("rank 1 called MPI_Abort with the error code 17") == 1


def test_a_deadline_is_a_setting(program: Programs) -> None:
    command = map(str, mpiexec(2, program("mistakes.c"), "waits_for_input"))
    variables = environment(COLLIGO_TIMEOUT=10)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=variables) as job:
        assert "(MPI_Allreduce): timed out after 10 s waiting for rank 0" in job.stderr.read()


def test_status_and_traces(program: Programs, tmp_path: Path) -> None:
    command = map(str, mpiexec(2, program("mistakes.c"), "waits_for_input"))
    variables = environment(COLLIGO_TRACE=tmp_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as job:
        assert job.stdout.readline() == "waiting\n"
        pid = next(tmp_path.glob("*.trace")).name.split("-")[-1].split(".")[0]
        eventually(lambda: "MPI_Allreduce MPI_UNSIGNED[5] MPI_BXOR" in output(COMMAND, "status", pid))
        job.stdin.close()
        assert job.wait(PATIENCE) == 0
    output(COMMAND, "trace", tmp_path)
    assert "MPI_Allreduce MPI_UNSIGNED[5] MPI_BXOR" in (tmp_path / "trace.json").read_text()
