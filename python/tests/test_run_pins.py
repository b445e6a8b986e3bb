"""The pins that `clferry run` makes, against a stand-in driver that keeps a pin's old pages."""

import re
from pathlib import Path

import pytest
from running import beneath, run

NVIDIA, AMD, INTEL = "NVIDIA CUDA", "AMD Accelerated", "Intel(R) OpenCL"
VENDORS = pytest.mark.parametrize("platform", [NVIDIA, AMD, INTEL])
SOLVER = Path(__file__).parents[2] / "examples/c/plain_solver.c"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pins")
    sources = [Path(__file__).with_name(f"recurring_{name}.c") for name in ("cases", "random")]
    for source in *sources, SOLVER:
        done = run("cc", "-O1", "-pthread", source, "-lOpenCL", "-o", folder / source.stem)
        assert done.returncode == 0, done.stderr
    return folder


def card(platform, orders=""):
    persona = f"set gpus 2; set platform {platform};" if platform else ""
    return beneath(f"{persona} set old-pages; set peaks; {orders}")


@pytest.fixture
def case(under, built):
    """Runs a case, which must find no wrong byte. It gives the report with the stand-in's peaks."""

    def run_case(name, platform=NVIDIA, *flags, orders=""):
        done, report = under(*flags, built / "recurring_cases", name, **card(platform, orders))
        assert done.stdout == ""
        peaks = re.findall(r"peak ([a-z ]+) (\d+)", done.stderr)
        return report | {name: int(count) for name, count in peaks} | {"summary": done.stderr}

    return run_case


@VENDORS
def test_no_call_meets_a_pin_whose_memory_has_been_replaced(case, platform):
    report = case("replaced", platform)
    # Nine of the eleven ways begin with anonymous memory, and each is tried with ten calls.
    # One of those calls makes a buffer over host memory itself.
    assert report["pinning"] >= 9 * 10 + 11 and report["not_pinned"] == ["not-anonymous"]


def test_each_of_those_ways_and_calls_gives_wrong_bytes_under_a_pin_by_hand(built):
    done = run(built / "recurring_cases", "replaced_under_a_pin_by_hand", **card(NVIDIA))
    wrong = [line.split() for line in done.stdout.splitlines()]
    assert (len({way for way, _ in wrong}), len({call for _, call in wrong})) == (11, 10)


@VENDORS
def test_a_pending_command_keeps_its_part_of_a_pin_while_another_part_is_replaced(case, platform):
    report = case("half_replaced", platform)
    assert report["calls_pinned"] >= 17 * 4
    # NVIDIA's pins cannot end under another context's command.
    assert platform != NVIDIA or report["unpinning"] >= 6


@pytest.mark.parametrize(
    "platform, flags, seed",
    [
        (NVIDIA, ["--always"], 1),
        (NVIDIA, [], 2),
        (AMD, ["--always"], 3),
        (INTEL, ["--always"], 4),
    ],
)
def test_threads_that_replace_their_memory_at_random_get_the_right_bytes(
    under, built, platform, flags, seed
):
    _, report = under(*flags, built / "recurring_random", str(seed), "40", **card(platform))
    assert report["calls_pinned"] > 0 and "failure" not in report


@pytest.mark.parametrize(
    "platform, flags, pins",
    [(NVIDIA, [], 6), (AMD, [], 12), (INTEL, [], 12), ("", ["--always"], 12)],
)
def test_each_shape_is_pinned_for_all_that_the_driver_needs(case, platform, flags, pins):
    report = case("shapes", platform, *flags)
    assert report["pinning"] == pins and report["device copies"] == 0
    # The driver must have seen as pinned all that we count so.
    assert report["on pins"] >= report["calls_pinned"] >= 100
    assert report["bytes_pinned"] == report["calls_pinned"] << 20


def test_a_cpu_or_an_unknown_gpu_is_left_alone(case):
    for platform in "", "Never Heard Of":
        assert case("growing", platform)["pinning"] == 0
    assert case("growing", "Never Heard Of", "--always")["calls_pinned"] > 0


@VENDORS
def test_parts_that_overlap_come_to_share_a_pin(case, platform):
    report = case("parts", platform)
    assert report["calls_pinned"] > 200 and report["pinning"] <= 5


def test_a_pin_grows_with_its_calls_and_spans_the_gaps_of_a_rectangle(case):
    # The shorter calls are pinned from the 20th, and the longer from the 12th or the 13th.
    assert case("growing")["calls_pinned"] >= 21 + 28
    assert case("far_rows")["calls_pinned"] == 55


@VENDORS
def test_a_call_may_start_in_a_pin_and_end_past_it(case, platform):
    assert case("overrun", platform)["pinning"] == 12


def test_a_command_with_no_event_keeps_its_pin_until_it_has_ended_and_no_longer(case):
    assert case("replaced_beside_a_running_command")["pinning"] == 10
    assert case("replaced_behind_other_work")["calls_pinned"] == 6


@pytest.mark.parametrize("platform", [NVIDIA, AMD])
def test_a_wrong_call_on_a_pin_gets_the_drivers_error(case, platform):
    assert case("refused", platform, orders=f"set most {32 << 20}")["pinning"] >= 2


def test_a_callback_does_not_wait_for_an_unmap(case, monkeypatch):
    monkeypatch.setenv("POCL_MAX_PTHREAD_COUNT", "1")
    assert case("overrun_in_a_callback", AMD)["unpinning"] == 1


def test_a_longer_pin_takes_over_under_calls_that_are_always_in_flight(case):
    assert case("pipeline")["pinning"] == 2


def test_no_pin_is_made_under_a_command_that_was_enqueued_before_it(case):
    assert case("earlier_command")["calls_pinned"] == 0


def test_discards_nearby_neither_prevent_pins_nor_hold_calls_up(case):
    assert case("after_discards")["calls_pinned"] >= 5 + 100 + 170
    assert case("beside_discards")["calls_pinned"] >= 5


def test_the_least_recently_used_pins_go_first(case):
    # One range of the 701 is used throughout. It would be pinned again if it went with the oldest.
    report = case("many_ranges", NVIDIA, "--always")
    assert (report["pins"], report["pinning"]) == (512, 701)


def test_memory_that_is_mapped_anew_for_each_step_is_not_pinned_again_and_again(case):
    assert case("allocated_anew")["pinning"] <= 3


@VENDORS
def test_a_released_context_lets_go_of_its_pins(case, platform):
    report = case("released_contexts", platform)
    # Two contexts live throughout, and each pin holds a reference to its own. A busy host may end one late.
    assert report["pinning"] == 6 and report["pins"] <= 2 and report["contexts"] <= 2 + 2 + 1
    assert case("released_under_another_context", platform)["calls_pinned"] >= 5


def test_a_call_that_does_not_block_does_not_wait_for_its_pin(case):
    assert case("never_blocking", AMD, orders="hold clEnqueueMapBuffer")["calls_pinned"] == 0


def test_a_fork_and_a_signal_find_nothing_changed(case):
    assert (case("forked")["calls_pinned"], case("signalled")["calls_pinned"]) == (23, 5)


def test_no_pin_lies_under_a_buffer_of_the_programs(case):
    report = case("wrapped_by_the_program")
    assert (report["calls_pinned"], report["pins"]) == (5, 1)


@pytest.mark.parametrize(
    "name, orders, reason, words",
    [
        ("in_a_container", "", "no-userfaultfd", "container refuses"),
        ("own_userfaultfd", "", "own-userfaultfd", "of its own"),
        ("growing", "fail pinning", "driver", "the driver refused"),
    ],
)
def test_the_summary_says_why_nothing_was_pinned(case, name, orders, reason, words):
    report = case(name, orders=orders)
    assert (report["calls_pinned"], report["not_pinned"]) == (0, [reason])
    assert words in report["summary"]


def test_a_solvers_halos_are_pinned_and_an_exchange_is_recommended(under, built):
    done, report = under(built / "plain_solver", "256", "100", **card(NVIDIA))
    assert "\n0 cells differ" in done.stdout and report["calls_pinned"] > 200
    assert "suits an exchange" in done.stderr and "clferry_copy" not in done.stderr
