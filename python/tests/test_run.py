"""`clferry run` and its layer, as the wheel installs them."""

import functools
import json
import re
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from running import CLFERRY, beneath, run

PROGRAM = [sys.executable, str(Path(__file__).with_name("plain_program.py"))]
EXAMPLE = Path(__file__).parents[2] / "examples/c/plain_transfers.c"


@pytest.fixture(scope="module")
def c_program(tmp_path_factory):
    built = tmp_path_factory.mktemp("c") / "program"
    done = run("cc", Path(__file__).with_name("plain_program.c"), "-ldl", "-o", built)
    assert done.returncode == 0, done.stderr
    return built


@functools.cache
def plain_output(name):
    done = run(*PROGRAM, name)
    assert done.returncode == 0 and done.stdout, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "name, taken",
    [
        ("shapes", 16),
        ("creation", 4),
        ("errors", 2),
        ("order", 3),
        ("out_of_order", 1),
        ("blocked_by_another_thread", 1),
        ("events", 4),
        ("linked", 0),
    ],
)
def test_a_program_cannot_tell(under, name, taken):
    done, report = under("--always", *PROGRAM, name, "--unpinned")
    assert done.stdout == plain_output(name)
    assert report["calls_taken"] >= taken and "failure" not in report


@pytest.mark.parametrize("name", ["errors", "events", "two_threads"])
def test_a_program_cannot_tell_that_its_memory_is_pinned(under, name):
    done, report = under("--always", *PROGRAM, name)
    assert done.stdout == plain_output(name) and report["calls_pinned"] > 0


@pytest.mark.parametrize("persona", ["", "set gpus 2"])
def test_another_threads_command_never_runs_during_a_read(under, persona):
    # The delays widen the gaps between our chunks and between our markers. A GPU of an unknown
    # driver is given no barriers.
    orders = f"{persona}; delay ReadBuffer us=1000; delay Barrier us=2000"
    done, report = under("--always", *PROGRAM, "two_threads", "--unpinned", **beneath(orders))
    assert set(done.stdout.split()) == {"0"}
    assert report["shared-queue"] > 0 and "failure" not in report
    assert report["calls_taken"] > 0 or persona


@pytest.mark.parametrize(
    "call, nth",
    # The first half of each list is of calls that block. A name fits its rectangle's call too.
    [
        *[("WriteImage", nth) for nth in (1, 3)],
        *[("ReadImage", nth) for nth in (1, 2)],
        *[("WriteBuffer", nth) for nth in (2, 3, 5, 6)],
        *[("ReadBuffer", nth) for nth in (1, 2, 3, 4)],
    ],
)
def test_the_driver_makes_a_call_that_clferry_has_failed(under, call, nth):
    orders = f"fail clEnqueue{call} nth={nth}"
    done, report = under("--always", *PROGRAM, "shapes", "--unpinned", **beneath(orders))
    assert (done.stdout, report["failure"]) == (plain_output("shapes"), 1)
    assert f"clEnqueue{call}" in done.stderr


def test_a_mipmapped_image_keeps_the_level_in_its_origin(under, c_program):
    for flags in ["--always"], []:
        done, report = under(*flags, c_program, **beneath("set mipmaps; set peaks"))
        assert "peak levels 6\n" in done.stderr and report["calls_taken"] == 0


def test_intels_unified_memory_is_left_to_the_driver(under):
    _, report = under("--always", *PROGRAM, "odd_and_even_addresses", **beneath("set usm"))
    assert (report["calls_taken"], report["pinned"]) == (1, 1)


def test_a_program_may_close_the_loader_and_open_it_again(under, c_program):
    for flags, taken in (["--always"], 4), ([], 0):
        done, report = under(*flags, c_program, "twice")
        assert (done.stdout, report["calls_taken"]) == ("eight pixels\n" * 2, taken)


def test_an_exit_handler_may_make_the_first_long_read_or_wait_for_a_pending_one(under, c_program):
    assert under(c_program, "read-at-exit", **beneath("set gpus 1"))[0].stdout == "0 7\n"
    done, report = under("--always", c_program, "finish-at-exit")
    assert (done.stdout, report["calls_taken"]) == ("0 7\n", 1)


def test_a_context_goes_when_a_buffers_destructor_releases_it(under, c_program):
    done, report = under("--always", c_program, "release-in-callback", "6", **beneath("set peaks"))
    assert report["calls_taken"] == 6 and int(re.search(r"contexts (\d+)", done.stderr)[1]) <= 3


def test_a_run_inside_a_run_is_counted_by_both(under, c_program, tmp_path):
    inner = tmp_path / "inner"
    _, outer = under(CLFERRY, "run", "--always", "--report", inner, c_program)
    for report in outer, json.loads(inner.read_text()):
        assert (report["processes"], report["calls_taken"]) == (1, 2)


def test_a_call_that_does_not_block_does_not_time_the_driver(under):
    # Only the timing makes reads of under 33 MiB, and its first would outlast the test.
    orders = "set gpus 1; set platform NVIDIA CUDA; delay ReadBuffer us=1 min=34000000;"
    orders += "delay ReadBuffer us=600000000"
    done, report = under(*PROGRAM, "long_calls_behind_an_event", **beneath(orders))
    assert done.stdout == plain_output("long_calls_behind_an_event")
    assert report["not-started"] == 3

    # Where such calls are never taken, no buffer is made to time the driver with.
    done, _ = under(*PROGRAM, "long_calls_behind_an_event", **beneath("set gpus 1; set peaks"))
    assert "peak mems 1\n" in done.stderr


@pytest.mark.parametrize("persona, taken", [("", 10), ("set gpus 1;", 5)])
def test_contexts_and_buffers_go_when_the_program_releases_them(under, persona, taken):
    # Only a GPU has pinned memory, and only PoCL's CPU has its non-blocking calls taken.
    done, report = under("--always", *PROGRAM, "release", **beneath(persona + "set peaks 1"))
    peaks = {name: int(count) for name, count in re.findall(r"peak (\w+) (\d+)", done.stderr)}
    assert report["calls_taken"] == taken
    assert peaks["contexts"] == 2 and peaks["mems"] <= 3


def test_a_relay_is_pointed_out_and_mapped_memory_is_left_alone(under):
    done, report = under("--always", *PROGRAM, "relay", "--unpinned")
    assert (report["calls_taken"], report["calls_relayed"], report["pinned"]) == (4, 1, 1)
    assert "clferry_copy" in done.stderr
    assert under("--quiet", *PROGRAM, "relay")[0].stderr == ""


def test_a_program_that_moves_little_starts_no_thread(under):
    for variables, reason in ({}, "host-memory"), (beneath("set gpus 1"), "not-started"):
        done, report = under(*PROGRAM, "little", **variables)
        assert done.stdout == plain_output("little")
        assert (report["calls_taken"], report["short"], report[reason]) == (0, 1, 1)


def test_only_nvidia_keeps_a_buffer_with_alloc_host_ptr_on_the_device(under):
    for platform, reason in ("NVIDIA CUDA", "calls_taken"), ("AMD Accelerated", "host-memory"):
        variables = beneath(f"set gpus 1; set platform {platform}") | {"CLFERRY_ALWAYS": "1"}
        done, report = under(*PROGRAM, "allocated_by_the_driver", **variables)
        assert done.stdout == plain_output("allocated_by_the_driver")
        assert report[reason] == 2


def test_only_a_driver_that_measures_slower_loses_its_calls(under):
    # clferry's chunks are at most 4 MiB. So the first rule slows only the driver, and the second
    # slows clferry more.
    for rule, reason in ("us=200000 min=5000000", "calls_taken"), ("us=20000", "driver-as-quick"):
        orders = f"set gpus 1; delay ReadBuffer {rule}; delay WriteBuffer {rule}"
        done, report = under(*PROGRAM, "long_calls", **beneath(orders))
        assert done.stdout == plain_output("long_calls")
        assert (report["not-started"], report[reason]) == (1, 3)


def test_the_layer_works_alone():
    layer = str(Path(CLFERRY).parents[1] / "lib/libclferry_layer.so")
    done = run(*PROGRAM, "creation", OPENCL_LAYERS=layer, CLFERRY_ALWAYS="1")
    assert done.stderr.startswith("clferry: took 4 calls")
    assert run(*PROGRAM, "creation", OPENCL_LAYERS=layer, CLFERRY_QUIET="1").stderr == ""


def test_children_get_the_layer_even_where_the_usual_loader_ignores_layers(under, tmp_path):
    program, loader = tmp_path / "program", tmp_path / "libOpenCL.so.1"
    assert run("cc", EXAMPLE, "-l:libOpenCL.so.1", "-o", program).returncode == 0
    system = Path(re.search(r"libOpenCL.so.1 => (\S+)", run("ldd", program).stdout)[1])
    loader.write_bytes(system.read_bytes().replace(b"OPENCL_LAYERS", b"OPENCL_UNUSED"))
    opens = "import ctypes; ctypes.CDLL('libOpenCL.so').clGetPlatformIDs(0, None, b'1234')"
    script = '"$0" 5 && "$1" -c "$2"'
    arguments = ["--always", "sh", "-c", script, program, sys.executable, opens]
    _, report = under(*arguments, LD_LIBRARY_PATH=str(tmp_path))
    assert report["processes"] == 2 and report["calls_taken"] > 100

    late = '(while [ ! -e "$1" ]; do sleep 0.05; done; "$0" 5; echo "exit $?" >&2) &'
    script = f'"$0" run --quiet sh -c \'{late}\' "$1" "$2" 2>&1; touch "$2"'
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    outliving = run("sh", "-c", script, CLFERRY, program, tmp_path / "ended", **variables)
    assert outliving.stdout.endswith("exit 0\n")


def test_streams_signals_and_the_exit_code_are_the_programs():
    command = [CLFERRY, "run", "--", "sh", "-c"]
    done = run(*command, "echo $0; exit 7", "--always")
    assert (done.returncode, done.stdout) == (7, "--always\n")
    assert "never loaded" in done.stderr
    assert run(*command, "kill -SEGV $$").returncode == -signal.SIGSEGV
    waits = "trap 'exit 9' TERM; read word; echo $word; while :; do sleep 0.01; done"
    with subprocess.Popen([*command, waits], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as own:
        own.stdin.write(b"ready\n")
        own.stdin.flush()
        assert select.select([own.stdout], [], [], 60)[0] and own.stdout.readline() == b"ready\n"
        own.terminate()
        assert own.wait(10) == 9


def test_what_cannot_work_is_refused_with_its_cause(tmp_path):
    assert run(CLFERRY, "run", "no-such-program").returncode == 127
    done = run(CLFERRY, "run", "--report", tmp_path / "no/file", "echo", "ran")
    assert (done.returncode, done.stdout) == (1, "") and "no/file" in done.stderr
    alone = run(shutil.copy(CLFERRY, tmp_path), "run", "true")
    assert alone.returncode == 1 and "scripts/install" in alone.stderr
