"""A mock of `peers wgtensor-gpu DEVICE`. The device's name says how it fails."""

import json
import os
import sys
import time
from array import array
from pathlib import Path


def reply(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def main(fault: str) -> None:
    if fault == "absent":
        reply(error="there is no such device")
        return
    print("A driver's own line, which is no reply")
    kind = "software" if fault == "software" else "discrete"
    reply(version="1", device="A card", api="vulkan", kind=kind, memory=None)
    is_faulty = False
    for line in sys.stdin:
        request = json.loads(line)
        if request["do"] == "load":
            is_faulty = request["op"] == "matmul"
            if is_faulty and fault == "hangs":
                time.sleep(600)
            reply(ways=["Tensor"])
        elif request["do"] == "result":
            last = 4 if is_faulty and fault == "wrong" else 3
            Path(request["file"]).write_bytes(array("f", [1, 2, last]).tobytes())
            reply()
        elif is_faulty and fault == "crashes":
            os._exit(9)
        else:
            reply(median_ms=1, mean_ms=1)
    sys.exit(7 if fault == "crashes-at-exit" else 0)


if __name__ == "__main__":
    main(sys.argv[2])
