"""The three ways to run a contender. Each has `round(workload, requests)` and `close()`."""

import compileall
import json
import select
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from scripts.shops import ROOT
from tests.servers import free_port, serve

PATIENCE = 90
PRODUCTS = ["Coffee beans", "Coffee grinder", "Green tea", "Mug"]


class Failure(Exception):
    """A contender raised, hung, gave a wrong reply or broke the cap."""


class Worker:
    """A long-lived process whose threads call the WSGI handler, or the bare pool."""

    def __init__(self, contender, url, options):
        argv = [sys.executable, "-m", "tests.benchmarks.worker", contender.name, url, json.dumps(options)]
        self.process = subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def round(self, workload, requests, profile=None):
        order = {"workload": workload.name, "requests": requests, "profile": profile}
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(order).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            raise Failure(f"no result in {PATIENCE} s")
        if not (line := self.process.stdout.readline()):
            raise Failure(f"its process ended with {self.process.wait()}")
        result = json.loads(line)
        if error := result.pop("error"):
            raise Failure(error)
        return result

    def close(self):
        with self.process:
            self.process.terminate()


class ColdStart:
    """A new process for each round, timed from its launch to its first reply."""

    def __init__(self, *arguments):
        self.arguments = arguments
        compileall.compile_dir(ROOT / "pool_integrations", quiet=1)  # As pip did for the peers.

    def round(self, workload, requests):
        started = time.perf_counter()
        worker = Worker(*self.arguments)
        try:
            return worker.round(workload, 1) | {"seconds": time.perf_counter() - started}
        finally:
            worker.close()

    def close(self):
        pass


class ShopServer:
    """An example shop in one process of a real server. wrk compares every reply with one that was checked here."""

    def __init__(self, contender, url, workload):
        port = free_port()
        factory = f"tests.benchmarks.shop_app:{contender.family}_{'asgi' if workload.server == 'uvicorn' else 'wsgi'}"
        gunicorn = ["gunicorn", f"{factory}()", f"--bind=127.0.0.1:{port}"]
        argv = {
            "threads": [*gunicorn, f"--threads={workload.threads}"],
            "gevent": [*gunicorn, "--worker-class=gevent"],
            "uvicorn": ["uvicorn", "--factory", factory, f"--port={port}", "--no-access-log", "--lifespan=off"],
        }[workload.server]
        environment = {
            "PYTHONPATH": f"{ROOT}:{ROOT / f'example_{contender.family}'}",
            "SECRET_KEY": "benchmark",
            "DATABASE_URL": url,
            "CONTENDER": contender.name,
        }
        self.stack = ExitStack()
        self.server = self.stack.enter_context(serve(argv, None, environment, ROOT))
        self.url = f"http://127.0.0.1:{port}/{workload.view}"
        self.right_reply = None

    def round(self, workload, requests):
        if self.right_reply is None:
            return self._one_request()
        script = Path(__file__).with_name("replies.lua")
        argv = ["wrk", "-t1", f"-c{workload.threads}", "-d1s", "-s", script, self.url, "--", self.right_reply]
        result = json.loads(subprocess.run(argv, capture_output=True, check=True).stdout.splitlines()[-1])
        if (wrong := result.pop("wrong")) or not result["requests"]:
            raise Failure(f"{wrong} errors or wrong replies in {result['requests']}")
        self._one_request()  # It queues behind those that wrk left, which must not run in another's round.
        return result

    def _one_request(self):
        started = time.perf_counter()
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=7, verify=False), timeout=PATIENCE) as client:
                reply = client.get(self.url).raise_for_status()
        except httpx.HTTPError as error:
            raise Failure(f"{error!r:.80}; its log ends: {self.server.output()[-200:]!r}") from None
        if [product["name"] for product in reply.json()["products"]] != PRODUCTS:
            raise Failure(f"wrong products: {reply.text[:80]}")
        self.right_reply = reply.text
        return {"requests": 1, "seconds": time.perf_counter() - started}

    def close(self):
        self.stack.close()
