"""Time every command and public entry point: cold, warm, and at ten times the input size.

A cold run starts with an empty Numba cache. A command's time includes Python's startup, and also
represents the function of the same name. Each job runs in a separate process, whose peak RSS is
reported. Command-line arguments select jobs by name prefix.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
TAXI_STEM = shlex.quote(str(BENCHMARK_DIRECTORY.parent / "examples/taxi"))
GAME_OPTIONS = f"--env Taxi-v4 --observe {TAXI_STEM}.py:observe"
LEAGUE_OPTIONS = f"{GAME_OPTIONS} --returns -200 20 --league league"
LOGS_ARGUMENTS = "rallies.csv --style style.toml"
# Order matters: commands read earlier outputs. {n} is the scale, and {run} is a key of RUN_SCALES.
COMMANDS = {
    "--help": "--help",
    "init": "init rallies.csv --out draft-{run}.toml",
    "improve": f"improve {LOGS_ARGUMENTS} --player red --out red",
    "improve --all-players": f"improve {LOGS_ARGUMENTS} --all-players --out roster-{{run}}",
    "verify": "verify red",
    "verify --logs": "verify red --logs rallies.csv",
    "frontier": f"frontier {LOGS_ARGUMENTS} --player red --drift 0.05",
    "export": "export red --out red.json",
    "diagnose": f"diagnose {LOGS_ARGUMENTS} --out diagnosis",
    "identify": f"identify {LOGS_ARGUMENTS} --query query.csv",
    "archive add": "archive add case-{run}.db monday query.csv --style style.toml",
    "archive who": f"archive who case-{{run}}.db {LOGS_ARGUMENTS}",
    "record": (
        f"record {GAME_OPTIONS} --policy {TAXI_STEM}.py:flawed "
        f"--episodes {{n}}000 --out taxi-{{run}}.csv"
    ),
    "improve, event clock": f"improve taxi-{{run}}.csv --style {TAXI_STEM}.toml --out taxi",
    "play": f"play taxi {GAME_OPTIONS} --episodes {{n}}00",
    "audit": f"audit taxi {GAME_OPTIONS} --pairs {{n}}00",
    "promote": f"promote taxi {LEAGUE_OPTIONS}-{{run}} --test fixed --pairs {{n}}00",
    "evolve": (
        f"evolve taxi --logs taxi-{{run}}.csv {LEAGUE_OPTIONS}-{{run}} --rounds 1 --pairs {{n}}00"
    ),
}
RUN_SCALES = {"cold": 1, "warm": 1, "large": 10}
SETUP_SCRIPT = """
from playalike.data.sample import SAMPLE_STYLE_TOML, simulate_sample_logs
for scale in (1, 10):
    logs = simulate_sample_logs(30 * scale)
    logs.write_csv(f"{scale}/rallies.csv")
    logs.filter(player="red").head(150 * scale).write_csv(f"{scale}/query.csv")
    open(f"{scale}/style.toml", "w").write(SAMPLE_STYLE_TOML)
"""
TIMING_SCRIPT = """
import sys, time
from entry_points import JOBS
if len(sys.argv) == 1:
    sys.exit(print(*JOBS, sep="\\n"))
for scale in (1, 1, 10):
    job, start_time = JOBS[sys.argv[1]](scale), time.perf_counter()
    job()
    print(time.perf_counter() - start_time)
"""


def measure_process(command, working_directory, cache_directory):
    """Run `command`, and return the elapsed seconds, the peak RSS in megabytes, and the output.

    A child inherits its parent's peak RSS, so this module imports only the standard library.
    """
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(cache_directory),
        "PYTHONPATH": str(BENCHMARK_DIRECTORY),
    }
    start_time = time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=working_directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        output, error_output = process.stdout.read(), process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    # Exit code 1 reports a failed audit or promotion, which is a valid result.
    if os.waitstatus_to_exitcode(status) > 1 or "Traceback" in error_output:
        raise RuntimeError(f"{command[1:]} failed: {error_output}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024, output


def time_command(command_template, working_directory, cache_directory):
    """Return the seconds of each run in `RUN_SCALES`, and the peak megabytes of the last run."""
    seconds = []
    for run, scale in RUN_SCALES.items():
        arguments = shlex.split(command_template.format(n=scale, run=run))
        program = Path(sys.executable).with_name("playalike")
        elapsed, peak_megabytes, _ = measure_process(
            [program, *arguments], working_directory / str(scale), cache_directory
        )
        seconds.append(elapsed)
    return seconds, peak_megabytes


def time_entry_point(name, working_directory, cache_directory):
    """Return the cold, warm and large seconds of `entry_points.JOBS[name]`, and peak megabytes."""
    _, peak_megabytes, output = measure_process(
        [sys.executable, "-c", TIMING_SCRIPT, name], working_directory, cache_directory
    )
    return [float(line) for line in output.split()], peak_megabytes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        for scale in set(RUN_SCALES.values()):
            (working_directory / str(scale)).mkdir()
        measure_process([sys.executable, "-c", SETUP_SCRIPT], working_directory, working_directory)
        job_names = measure_process(
            [sys.executable, "-c", TIMING_SCRIPT], working_directory, working_directory
        )[2].splitlines()
        jobs = {
            f"playalike {name}": (time_command, command_template)
            for name, command_template in COMMANDS.items()
        }
        jobs |= {name: (time_entry_point, name) for name in job_names}
        print(
            "| job | cold, s | warm, s | ten times the size, s | growth | peak, MB |\n"
            + "|---" * 6
            + "|"
        )
        for index, (name, (time_job, job)) in enumerate(jobs.items()):
            if name.startswith(tuple(sys.argv[1:]) or ""):
                (cold, warm, large), peak_megabytes = time_job(
                    job, working_directory, working_directory / f"cache-{index}"
                )
                cells = (
                    f"`{name}`",
                    f"{cold:.3g}",
                    f"{warm:.3g}",
                    f"{large:.3g}",
                    f"{large / warm:.1f}",
                    f"{peak_megabytes:.0f}",
                )
                print("| " + " | ".join(cells) + " |", flush=True)
