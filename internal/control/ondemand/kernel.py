"""Runs a Jupyter kernel in the guest, for the language in the first argument. The second argument is pythonsetup.py.

Each line of standard input is a request in JSON. Each line of standard output is one of the kernel's messages, or the
message "done", which says that the kernel is ready for a request. Jupyter's own client speaks to the kernel.
"""

from __future__ import annotations

import json
import os
import queue
import shlex
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

START_TIMEOUT_SECONDS = 300
LATE_OUTPUT_TIMEOUT_SECONDS = 5
# END_OF_OUTPUT is the type of the marker message that send_late_output waits for.
END_OF_OUTPUT = "vivarium_end_of_output"


def quote_as_json(text: str) -> str:
    """Returns a string literal that Java, JavaScript and R all read as text."""
    return json.dumps(text, ensure_ascii=False)


class Syntax(NamedTuple):
    """How a language sets and removes an environment variable. {0} stands for the name, and {1} for the value."""

    quote: Callable[[str], str]
    assign: str
    remove: str


JAVASCRIPT = Syntax(quote_as_json, "process.env[{0}] = {1};", "delete process.env[{0}];")
SYNTAXES = {
    "python": Syntax(repr, "__import__('os').environ[{0}] = {1}", "__import__('os').environ.pop({0}, None)"),
    "bash": Syntax(shlex.quote, "export -- {0}={1}", "unset -v -- {0}"),
    "r": Syntax(quote_as_json, "Sys.setenv({0} = {1})", "Sys.unsetenv({0})"),
    "javascript": JAVASCRIPT,
    "typescript": JAVASCRIPT,
    # Java cannot change its environment, so E2B gives it system properties.
    "java": Syntax(quote_as_json, "System.setProperty({0}, {1});", "System.clearProperty({0});"),
}


def assignments(language: str, variables: Mapping[str, str | None]) -> str:
    """Returns code that sets each variable, or removes the variable if its value is None."""
    syntax = SYNTAXES[language]
    lines = []
    for name, value in variables.items():
        statement = syntax.remove if value is None else syntax.assign
        lines.append(statement.format(syntax.quote(name), syntax.quote(value or "")))
    return "\n".join(lines)


def send(kind: str, content: dict[str, Any]) -> None:
    print(json.dumps({"type": kind, "content": content}, default=str), flush=True)


def find_kernel(language: str) -> str:
    for name, found in KernelSpecManager().get_all_specs().items():
        if language in (name, found["spec"]["language"].lower()):
            return name
    if language == "javascript":  # Deno's kernel calls its language TypeScript, which includes JavaScript.
        return find_kernel("typescript")
    sys.exit(f"no kernel for {language} is installed")


def send_late_output(client: BlockingKernelClient) -> None:
    """Sends the output that Deno's kernel still has in its queue after a cell has ended.

    Jupyter's protocol says that a kernel reports "idle" after a cell's last output, but Deno 2.9 does not wait for its
    queue. So a second cell puts a marker at the end of that queue, and all output before the marker is sent. Deno names
    the second cell as the parent of that output, so the parent is not checked. Errors do not go through the queue.
    """
    code = f"await Deno.jupyter.broadcast({END_OF_OUTPUT!r}, {{}})"
    client.execute(code, silent=True, store_history=False, allow_stdin=False)
    while True:
        try:
            message = client.get_iopub_msg(timeout=LATE_OUTPUT_TIMEOUT_SECONDS)
        except queue.Empty:
            return  # The kernel has died, or the user's code has replaced Deno.jupyter.broadcast.
        if message["msg_type"] == END_OF_OUTPUT:
            return
        if message["msg_type"] in ("stream", "display_data", "execute_result"):
            send(message["msg_type"], message["content"])


def run_cell(manager: KernelManager, client: BlockingKernelClient, code: str, *, silent: bool) -> None:
    """Runs code and, unless it is silent, sends the messages that it causes."""
    request_id = client.execute(code, silent=silent, store_history=not silent, allow_stdin=False, stop_on_error=False)
    while True:
        try:
            message = client.get_iopub_msg(timeout=1)
        except queue.Empty:
            if not manager.is_alive():
                sys.exit("the kernel has died")
            continue
        if message["parent_header"].get("msg_id") != request_id:
            continue
        if message["content"].get("execution_state") == "idle":
            break
        if not silent:
            send(message["msg_type"], message["content"])
    if manager.kernel_name == "deno" and not silent:
        send_late_output(client)
    while client.shell_channel.msg_ready():
        client.get_shell_msg()


def read_requests(manager: KernelManager, cells: queue.Queue[dict[str, Any] | None], ended: threading.Event) -> None:
    """Queues each cell, and handles each interruption at once. The caller sets `ended` at the end of each cell."""
    for line in sys.stdin:
        request = json.loads(line)
        if not request.get("interrupt"):
            ended.clear()
            cells.put(request)
            continue
        # A kernel ignores an interruption that comes before the cell has begun, so it is repeated.
        while not ended.is_set():
            manager.interrupt_kernel()
            ended.wait(timeout=1)
    cells.put(None)


def start_kernel(language: str) -> tuple[KernelManager, BlockingKernelClient]:
    # Unix sockets keep the kernel off the guest's TCP ports, which a client of the host can reach. Only Python's kernel
    # is known to support them. Any kernel also requires a key that only this process has.
    transport = {"transport": "ipc", "ip": os.path.join(tempfile.mkdtemp(), "kernel")} if language == "python" else {}
    manager = KernelManager(kernel_name=find_kernel(language), **transport)
    manager.start_kernel(stdout=sys.stderr)
    client = manager.blocking_client()
    client.start_channels(hb=False)
    client.wait_for_ready(timeout=START_TIMEOUT_SECONDS)
    return manager, client


def main(language: str, python_setup: str) -> None:
    if language in ("javascript", "typescript"):
        os.environ["NO_COLOR"] = "1"  # Deno would colour the text of each result.
    manager, client = start_kernel(language)
    if language == "python":
        run_cell(manager, client, f"exec({python_setup!r}, {{}})", silent=True)
    if language == "java":
        run_cell(manager, client, "System.getProperties().putAll(System.getenv());", silent=True)
    send("done", {})

    cells: queue.Queue[dict[str, Any] | None] = queue.Queue()
    ended = threading.Event()
    threading.Thread(target=read_requests, args=(manager, cells, ended), daemon=True).start()
    while cell := cells.get():
        variables = cell.get("env")
        if not variables:
            run_cell(manager, client, cell["code"], silent=False)
        elif language in SYNTAXES:
            run_cell(manager, client, assignments(language, variables), silent=True)
            run_cell(manager, client, cell["code"], silent=False)
            ended.set()  # An interruption must not hit the code that restores the variables.
            run_cell(manager, client, assignments(language, {name: os.getenv(name) for name in variables}), silent=True)
        else:
            problem = f"a cell in {language} cannot have variables of its own; pass them to Sandbox.create"
            send("error", {"ename": "NotSupported", "evalue": problem})
        ended.set()
        send("done", {})
    manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
