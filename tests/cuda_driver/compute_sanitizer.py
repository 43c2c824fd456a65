"""A stand-in for compute-sanitizer. Like the real one, it runs the program as its child and sums up at its end.

FAKE_REPORT is what it then writes to its log, and FAKE_CALLS a file to which it adds a line of JSON for each launch.
"""

import json
import os
import subprocess
import sys

command, options = sys.argv[1:], {}
while command[0].startswith("--"):
    options[command[0]], command = command[1], command[2:]
log_file = "%".join(part.replace("%p", str(os.getpid())) for part in options["--log-file"].split("%%"))
with open(log_file, "w", buffering=1) as log:
    log.write("========= COMPUTE-SANITIZER\n")
    child = subprocess.Popen(command, close_fds=False, start_new_session=True)
    with open(os.environ["FAKE_CALLS"], "a") as calls:
        caching = "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
        print(json.dumps({"options": options, "command": command, "pid": child.pid, "caching": caching}), file=calls)
    status = child.wait()
    log.writelines(f"========= {line}\n" for line in os.environ["FAKE_REPORT"].splitlines())
sys.exit(status)
