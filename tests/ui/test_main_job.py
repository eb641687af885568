import subprocess
import sys


def test_the_tour_then_two_voices_on_one_load_then_a_restart(gguf, pytestconfig):
    for stage in (["first", gguf("twin", "q4_k_m")], ["second"]):
        command = [sys.executable, "-m", "tests.ui.main_job", *stage]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert (done.returncode, done.stdout.strip()) == (0, "done"), done.stderr
        assert "Traceback" not in done.stderr
