"""The simulations, each in several ranges of seeds, so that test processes can share the work."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import released

pytestmark = pytest.mark.slow

SIMULATION = Path(__file__).with_name("simulation.py")
DECISIONS = SIMULATION.with_name("decision_simulation.py")
UPKEEP = SIMULATION.with_name("upkeep_simulation.py")
IN_A_BUCKET = SIMULATION.with_name("bucket_simulation.py")


def output_of(script, *arguments):
    result = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_no_schedule_loses_or_doubles_a_video(first_seed):
    output = output_of(SIMULATION, first_seed, 50)
    assert output.startswith("50 schedules passed")
    assert "catalogued_shards" in output


@pytest.mark.parametrize("first_seed", range(0, 100, 25))
def test_no_schedule_undoes_what_people_decided(first_seed):
    assert output_of(DECISIONS, first_seed, 25).startswith("75 schedules passed")


@pytest.mark.parametrize("first_seed", [230, 265])
def test_no_schedule_keeps_a_change_from_the_hub_or_its_consumer(first_seed):
    assert output_of(UPKEEP, first_seed, 15).startswith("45 schedules passed")


@pytest.mark.parametrize("first_seed", range(0, 100, 50))
def test_no_schedule_loses_or_doubles_a_video_in_a_bucket(first_seed):
    output = output_of(IN_A_BUCKET, first_seed, 50)
    assert output.startswith("50 schedules passed")
    assert "catalogued_shards" in output


def test_schedules_pass_on_an_s3_server(s3):
    assert output_of(IN_A_BUCKET, 0, 2, s3).startswith("2 schedules passed")


# A change to a simulation's random choices moves these seeds. To find new ones, give the script a count of some
# hundreds on the same release, and decision_simulation.py also `--all-faults`.
def test_the_simulation_finds_the_first_release_losing_rows(first_release):
    assert "lost rows" in released.python(first_release, SIMULATION, 57, 1).stderr


@pytest.mark.parametrize(
    ("seed", "fault"), [(1, "lost label, after import:"), (64, "unfinished remove, after remove:")]
)
def test_the_simulation_finds_the_second_release_losing_a_label_and_a_removal(second_release, seed, fault):
    assert fault in released.python(second_release, DECISIONS, seed, 1).stderr
