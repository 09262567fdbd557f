"""Jobs that are killed, that exit in mid-transfer, and that share a directory."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import offload
from tests.harness.scripts import run_python, run_script
from tests.harness.steps import SAVED, Step

PROLOGUE = """
import os, signal, sys, offload
from tests.harness.faults import Faults
from tests.harness.steps import SAVED, Step

directory, device = sys.argv[1:]
drive = Faults().watch(directory)
step = Step(device)
"""

KILLED = """
drive.refuse_tmpfile()
named = offload.to_ssd(directory, min_bytes=0)
drive.heal()
unnamed = offload.to_ssd(directory + "/unnamed", min_bytes=0)
losses = [step.forward(named), step.forward(unnamed)]
with drive.writes.hold():
    losses.append(step.forward(unnamed, flush=False))
    drive.writes.wait_until_held()
    print(named.stats.bytes_written, unnamed.stats.bytes_written, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""

# At exit, reads and writes are running, and more wait for a rate cap.
EXITING = """
ssd = offload.to_ssd(directory, min_bytes=0)
assert step.run(ssd) == SAVED
stored = step.forward(ssd)
capped = step.forward(offload.to_ssd(directory + "/capped", min_bytes=0, max_write_rate="1B/s"), flush=False)
drive.limit_rate(1e6)
stored.grad_fn.next_functions[0][0]._saved_self
writing = step.forward(ssd, flush=False)
print(ssd.stats.bytes_read < 2 * SAVED, ssd.stats.bytes_written < 3 * SAVED)
"""

devices = pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def run_job(source, directory, name, **options):
    return run_script(PROLOGUE + source, directory, name, cuda=name == "cuda", faults=True, **options)


def files_in(directory):
    return [path for path in directory.rglob("*") if not path.is_dir()]


@devices
def test_sigkill_leaves_no_file(tmp_path, name):
    job = run_job(KILLED, tmp_path, name, check=False)
    assert (job.returncode, job.stdout.split()) == (-signal.SIGKILL, [str(SAVED)] * 2), job.stderr
    assert files_in(tmp_path) == []


@devices
@pytest.mark.slow
def test_exit_with_transfers_in_flight_beside_another_job(tmp_path, name):
    step, ssd = Step(), offload.to_ssd(tmp_path, min_bytes=0)
    waiting = step.forward(ssd)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run_job, EXITING, tmp_path, name)
        while not wait([other], timeout=0.02).done:
            assert step.run(ssd) >= SAVED
    assert (other.result().stdout, other.result().stderr) == ("True True\n", "")
    step.backward(waiting)
    assert files_in(tmp_path) == []


LATE_AUTOGRAD_THREAD = """
import threading, time, types, torch
from offload._torch.autograd import after_backward

def free_late(callback):
    time.sleep(0.1)
    print("freed", flush=True)

def queue_callback(callback):
    threading.Thread(target=free_late, args=(callback,), daemon=True).start()

torch.autograd.Variable._execution_engine = types.SimpleNamespace(queue_callback=queue_callback)
after_backward(lambda: None)
"""


def test_an_exit_waits_for_autograds_thread_to_free_our_callbacks():
    """The handler that is registered first runs last, just before the interpreter shuts down."""
    script = "import atexit, os; atexit.register(os._exit, 0)" + LATE_AUTOGRAD_THREAD
    assert run_python("-c", script).stdout == "freed\n"
