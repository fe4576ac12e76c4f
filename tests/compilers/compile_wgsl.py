"""Gives each WGSL file in a folder to Chromium's compiler, and fails if one is refused.

Unlike naga, that compiler holds a shader to WGSL's rules on uniform control flow.
Chromium runs headless, on its software adapter, and loads one page from localhost.
A shader that needs a feature which the adapter lacks is counted and left out.
"""

import argparse
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_suffix(".html")
TIME_LIMIT_SECONDS = 600
FLAGS = [
    "--headless",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Without this rule, Chromium makes DNS queries for its vendor's hosts at every
    # start.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# A negative control: unless the compiler refuses this shader, its accepting the others
# proves nothing.
DIVERGENT_BARRIER = """
@compute @workgroup_size(4)
fn main(@builtin(local_invocation_index) i: u32) { if i == 0u { workgroupBarrier(); } }
"""


def compile_in_chromium(shaders: dict[str, str]) -> dict[str, Any]:
    """What the page reports: `results` by the shaders' names, or a `failure`."""
    reports: queue.Queue[dict[str, Any]] = queue.Queue()
    files = {
        "/": ("text/html", PAGE.read_bytes()),
        "/shaders": ("application/json", json.dumps(shaders).encode()),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path not in files:
                return self.send_error(404)
            kind, body = files[self.path]
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()
            reports.put(json.loads(body))

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        tempfile.TemporaryFile("w+") as log,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["chromium", *FLAGS, f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            command.append("--no-sandbox")  # It does not start as root otherwise.
        command.append(f"http://127.0.0.1:{server.server_port}/")
        browser = subprocess.Popen(
            command, stdout=log, stderr=log, start_new_session=True
        )
        try:
            return reports.get(timeout=TIME_LIMIT_SECONDS)
        except queue.Empty:
            log.seek(0)
            return {"failure": f"the page never reported. The log:\n{log.read()}"}
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()
            server.shutdown()


def main(folder: Path) -> None:
    shaders = {path.name: path.read_text() for path in sorted(folder.glob("*.wgsl"))}
    report = compile_in_chromium(shaders | {"control": DIVERGENT_BARRIER})
    if "failure" in report:
        sys.exit(f"Chromium compiled nothing: {report['failure']}")
    results = report["results"]
    if "uniform control flow" not in results["control"].get("errors", ""):
        sys.exit(f"Chromium did not refuse a divergent barrier: {results['control']}")

    counts = Counter(accepted=0, refused=0)
    for name in shaders:
        result = results[name]
        if "lacks" in result:
            counts[f"left out for {result['lacks']}"] += 1
        elif result["errors"]:
            counts["refused"] += 1
            print(f"Chromium refuses {name}:\n{result['errors']}\n")
        else:
            counts["accepted"] += 1
    print("Chromium:", ", ".join(f"{count} {what}" for what, count in counts.items()))
    sys.exit(1 if counts["refused"] or not counts["accepted"] else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
