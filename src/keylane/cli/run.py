"""`keylane run`, `dev` and `demo`: the commands that start roles."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from keylane.cli.output import DirectoryArgument, emit_line
from keylane.errors import KeylaneError
from keylane.garbage import Collector
from keylane.scrubbing import unscrubbed
from keylane.service import Role

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
EXIT_SECONDS = 3
# A signal that lands on another thread is handled only when the main one next wakes.
WAKE_SECONDS = 1


def run(
    directory: DirectoryArgument = Path(),
    role: Annotated[
        list[Role] | None, typer.Option(help="A role to run. May be repeated; all by default.")
    ] = None,
) -> None:
    """Run roles against the configured Kafka and PostgreSQL."""
    with _until_signalled():
        import structlog

        from keylane.settings import load_settings

        roles, settings = role or list(Role), load_settings(directory)
        worker = None
        if Role.WORKER in roles:
            from keylane.worker.supervisor import Supervisor

            worker = Supervisor(settings.directory, settings.hash_seed)
        from keylane.node import Node

        with Node(settings, roles, worker) as node:
            collector = Collector()
            node.wait_ready()
            structlog.get_logger().info("ready", roles=",".join(roles), http=node.address)
            while True:
                node.watch(WAKE_SECONDS)
                collector.collect_if_due()


def dev(
    directory: DirectoryArgument = Path(),
    services_only: Annotated[
        bool, typer.Option("--services-only", help="Start Kafka and PostgreSQL, but no role.")
    ] = False,
) -> None:
    """Run every role on an embedded Kafka and PostgreSQL, and reload when the project changes.

    Their data is kept in DIR/.keylane.
    """
    with _until_signalled(), ExitStack() as stack:
        from keylane.cli.reload import Reloader
        from keylane.local.services import (
            dev_settings,
            lock_folder,
            prepare_folder,
            publish_env_file,
            running_services,
        )
        from keylane.settings import ENV_FILE, load_settings

        reloader = None
        if not services_only:
            reloader = stack.enter_context(Reloader(load_settings(directory)))
            reloader.load()
        folder = directory / ENV_FILE.parent
        stack.enter_context(lock_folder(folder))
        prepare_folder(folder)
        given = load_settings(directory)
        emit_line("Starting Kafka and PostgreSQL")
        services = stack.enter_context(running_services(folder))
        settings, address = dev_settings(given, services), None
        if reloader:
            stack.callback(reloader.stop)  # before the services
            address = reloader.start(settings, services.restart_ended)
        stack.enter_context(publish_env_file(settings, address))
        emit_line(f"Kafka     {services.kafka}")
        emit_line(f"Settings  {directory / ENV_FILE}")
        if address:
            with redirect_stdout(unscrubbed(sys.stdout)):
                emit_line(f"Sign in   {_sign_in_link(address, settings.variables)}")
        emit_line("Ready. Press Ctrl-C to stop.")
        if reloader:
            reloader.follow()
        while True:
            time.sleep(WAKE_SECONDS)
            services.restart_ended()


def dev_node() -> None:
    """Not a command: the process in which `dev` runs one version of the project."""
    with suppress(typer.Exit), _until_signalled():
        from keylane.cli.dev_node import running_node

        with suppress(KeylaneError), running_node(int(sys.argv[1])) as node:  # `dev` prints it
            collector = Collector()
            while True:
                node.watch(WAKE_SECONDS)
                collector.collect_if_due()


def demo() -> None:
    """Run a bundled example on embedded services, show what happened, and exit."""
    with _until_signalled(logging.WARNING):
        from keylane.demo.run import run_demo

        run_demo()


def _sign_in_link(address: str, variables: dict[str, str]) -> str:
    from urllib.parse import quote

    return f"http://{address}/login?token={quote(variables['KEYLANE_API_TOKEN'], safe='')}"


@contextmanager
def _until_signalled(log_level: int = logging.INFO) -> Iterator[None]:
    """The first signal unwinds the block, which stops things in order. A second one kills."""

    def interrupt(*_: object) -> NoReturn:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda second, _: os._exit(128 + second))
        raise KeyboardInterrupt

    def listen() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, interrupt)

    def signal_again(swallowed: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised inside a finaliser, and so would the signal."""
        if swallowed.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(swallowed)
            return
        listen()
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM]).start()

    status = 1
    try:
        sys.unraisablehook = signal_again
        listen()
        from keylane.logs import configure_logs

        configure_logs(log_level)
        yield
    except KeyboardInterrupt:
        status = 0
        raise typer.Exit from None  # the signal may have come before the block began
    except KeylaneError as error:
        status = error.exit_status
        raise
    except RuntimeError as error:
        # `threading` answers a signal that lands inside one of its waits with an error of its own.
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        status = 0
        raise typer.Exit from None
    finally:
        # Python waits at exit for every thread, and one of a user's tools may never return.
        timer = threading.Timer(EXIT_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
