"""Running the commands as programs."""

import json
import os
import shutil
import subprocess
import sysconfig

LORIKEET = shutil.which("lorikeet", path=sysconfig.get_path("scripts"))
ASK = ("ask", "--model", "tiny", "--temperature", "0", "--max-tokens", "6")


def run(*arguments, stdin=b"", cwd=None, **env):
    command = [LORIKEET, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, cwd=cwd, env=os.environ | env)
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def as_json(*arguments, **options):
    code, out, err = run(*arguments, "--json", **options)
    assert code == 0, err
    return json.loads(out)


def content(*arguments, **options):
    return as_json(*arguments, **options)["choices"][0]["message"]["content"]
