"""One contender's process. For each line of JSON on standard input, it runs a round and prints a line of JSON."""

import cProfile
import io
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from threading import Barrier

from tests.benchmarks.answers import ON_STANDBY, answer, keys
from tests.benchmarks.contenders import CONNECTIONS, CONTENDERS
from tests.benchmarks.workloads import WORKLOADS


class WrongReply(Exception):
    pass


class Round:
    """Clients that share a number of requests. Each sends its next as soon as it has a reply."""

    def __init__(self, app, family, workload, numbers, threads):
        self.app, self.workload, self.numbers = app, workload, iter(numbers)
        self.send = self.borrow if family == "pool" else self.call_wsgi
        self.start = Barrier(threads, action=self.start_clock)
        self.waits, self.from_standby, self.error = [], [], None

    def start_clock(self):
        self.started = time.perf_counter()

    def client(self):
        """Gives the time of its last reply."""
        self.start.wait()
        try:
            for number in self.numbers:
                if self.error:
                    break
                reply, right = self.send(number), answer(self.workload.view, number)
                if reply == right + ON_STANDBY:
                    self.from_standby.append(number)
                elif reply != right:
                    raise WrongReply(f"{reply[:40]!r} instead of {right[:40]!r}")
        except Exception as error:
            self.error = self.error or f"{type(error).__name__}: {error}".splitlines()[0]
        return time.perf_counter()

    def call_wsgi(self, number):
        environ = {
            "REQUEST_METHOD": "POST" if self.workload.writes else "GET",
            "PATH_INFO": f"/{self.workload.view}",
            "QUERY_STRING": str(number),
            "HTTP_COOKIE": self.workload.cookie,
            "SERVER_NAME": "localhost",
            "SERVER_PORT": "80",
            "SERVER_PROTOCOL": "HTTP/1.1",
            "wsgi.url_scheme": "http",
            "wsgi.input": io.BytesIO(),
            "wsgi.errors": sys.stderr,
        }
        statuses = []
        response = self.app(environ, lambda status, headers, error=None: statuses.append(status))
        try:
            body = b"".join(response).decode()
        finally:
            if hasattr(response, "close"):
                response.close()
        if statuses != ["200 OK"]:
            raise WrongReply(f"{statuses[0]}: {body[:80]!r}")
        return body

    def borrow(self, number):
        get, put = self.app
        asked = time.perf_counter()
        connection = get()
        self.waits.append(time.perf_counter() - asked)
        try:
            if self.workload.view == "no_database":
                return "done"
            with connection.cursor() as cursor:
                return cursor.execute("SELECT name FROM item WHERE id = %s", keys(number, 1)).fetchone()[0]
        finally:
            put(connection)


def profiled(function, path):
    with cProfile.Profile() as profile:
        result = function()
    profile.dump_stats(path)
    return result


def main(name, url, options):
    contender = CONTENDERS[name]
    module = import_module(f"tests.benchmarks.{contender.family}_app")
    app = module.build(contender, url, json.loads(options))
    threads = []  # They outlive the rounds, as a server's do. Persistent connections belong to them.
    sent = 0
    for line in sys.stdin:
        order = json.loads(line)
        workload, requests = WORKLOADS[order["workload"]], order["requests"]
        if contender.family == "django":
            module.set_atomic_requests(workload.atomic_requests)
        count = workload.threads if contender.capped else min(workload.threads, CONNECTIONS)
        threads += [ThreadPoolExecutor(1) for _ in range(count - len(threads))]
        requests = max(requests, count)
        this = Round(app, contender.family, workload, range(sent, sent + requests), count)
        sent += requests
        first = (profiled, this.client, order["profile"]) if order["profile"] else (this.client,)
        clients = [threads[0].submit(*first), *(thread.submit(this.client) for thread in threads[1:count])]
        seconds = max(client.result() for client in clients) - this.started
        result = {"requests": requests, "seconds": seconds, "error": this.error}
        if workload.consistency:
            result["on_standby"] = len(this.from_standby) / requests
        if waits := sorted(this.waits):
            result |= {"worst_wait": waits[-1], "spread": waits[-1] / waits[len(waits) // 2]}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
