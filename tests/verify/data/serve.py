"""A service shaped like vLLM's, with a front end and an engine: `serve PORT`, or `ask PORT FILE`."""

import ctypes
import http.server
import json
import os
import sys
import time
import urllib.request

from setproctitle import setproctitle


def serve(port):
    from tiny import _C

    def mark():
        out = (ctypes.c_int * 8)()
        ctypes.CDLL(_C.__file__).norm(out)
        return out[0] & 0xFF

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/health" and os.environ.get("VLLM_DCU_KERNEL_DIAG") == "1":
                print(f"DCU_KERNEL_DIAG selected={mark() != 13} shape=(1, 4096) dtype=torch.float16")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"%d" % mark())

    if not (engine := os.fork()):
        if "--detach" in sys.argv:
            os.setsid()
        setproctitle("TINY::EngineCore")
        time.sleep(600)
        os._exit(0)
    server = http.server.HTTPServer(("127.0.0.1", port), Handler)
    print("engine", engine, flush=True)
    server.serve_forever()


def ask(port, path):
    """The throughput is the number that the kernel gave, so a test can tell which build ran."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/generate") as reply:
        mark = int(reply.read())
    with open(path, "w") as stream:
        json.dump({"completed": 1, "failed": 0, "output_throughput": mark, "mean_ttft_ms": 5}, stream)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(int(sys.argv[2]))
    else:
        ask(int(sys.argv[2]), sys.argv[-1])
