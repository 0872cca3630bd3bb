import subprocess
import sys
from pathlib import Path

from tests import released

SIMULATION = Path(__file__).with_name("simulation.py")
DECISIONS = SIMULATION.with_name("decision_simulation.py")


def test_no_schedule_loses_or_doubles_a_video():
    result = subprocess.run([sys.executable, SIMULATION, "0", "200"], capture_output=True, text=True)
    assert result.stdout.startswith("200 schedules passed"), result.stderr
    assert "catalogued_shards" in result.stdout


def test_the_simulation_finds_the_first_release_losing_rows(first_release):
    assert "lost rows" in released.python(first_release, SIMULATION, 0, 500).stderr


def test_no_schedule_undoes_what_people_decided():
    result = subprocess.run([sys.executable, DECISIONS, "0", "100"], capture_output=True, text=True)
    assert result.stdout.startswith("300 schedules passed"), result.stderr


def test_the_simulation_finds_the_second_release_losing_a_label_and_a_removal(second_release):
    faults = released.python(second_release, DECISIONS, 0, 100, "--all-faults").stderr
    assert "lost label, after import:" in faults
    assert "unfinished remove, after remove:" in faults


def on_a_bucket(*arguments):
    script = SIMULATION.with_name("bucket_simulation.py")
    return subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)


def test_no_schedule_loses_or_doubles_a_video_in_a_bucket():
    result = on_a_bucket(0, 50)
    assert result.stdout.startswith("50 schedules passed"), result.stderr
    assert "catalogued_shards" in result.stdout


def test_schedules_pass_on_an_s3_server(s3):
    result = on_a_bucket(0, 2, s3)
    assert result.stdout.startswith("2 schedules passed"), result.stderr
