"""Log records and warnings reach the driver's handlers."""

import logging
import os
import threading
import warnings

import pytest

from tests.support import wait_until
from workers import ANY, WorkerLost, pmap, remote_call, worker_logs


def test_a_record_arrives_whole_and_is_in_the_calls_logs(pair, caplog):
    def fit():
        logging.getLogger("fit.inner").debug("too fine")
        logging.getLogger("fit.inner").info("fitted %d", 3, extra={"loss": 0.5})
        try:
            int("x" * 10_000)
        except ValueError:
            logging.getLogger("fit").exception("failed " + "é" * 10_000)

    with caplog.at_level(logging.INFO, "fit"):
        future = remote_call(fit, 3)
        future.result()
    info, failure = caplog.records
    assert (info.name, info.levelname, info.getMessage()) == ("fit.inner", "INFO", "fitted 3")
    assert (info.worker, info.loss, info.funcName) == (3, 0.5, "fit")
    assert failure.getMessage() == "failed " + "é" * 10_000 and 'int("x" * 10_000)' in caplog.text
    assert future.logs.startswith("INFO:fit.inner:fitted 3\nERROR:fit:failed") and "ValueError" in future.logs
    assert worker_logs(3) == future.logs


def test_the_last_record_before_a_crash_is_not_lost(pair):
    with pytest.raises(WorkerLost, match="last words"):
        remote_call(lambda: (logging.error("last words"), os._exit(1)), ANY).result()


def test_a_record_is_written_once_whoever_set_the_handlers_up(local):
    local.write({
        "model.py": """
            import logging
            log = logging.getLogger("model")
            log.addHandler(logging.FileHandler("model.log"))
            log.addHandler(logging.StreamHandler())
            def fit(n):
                log.info("fitted %d", n)
                logging.warning("root %d", n)
        """
    })  # fmt: skip
    printed = local.run("""
        import logging, model
        logging.basicConfig(filename="run.log", level=logging.INFO, format="%(worker)s %(message)s")
        start(1)
        run(model.fit, range(2))
    """)
    assert printed.splitlines() == ["fitted 0", "fitted 1"] == (local.folder / "model.log").read_text().splitlines()
    assert (local.folder / "run.log").read_text().splitlines() == ["2 fitted 0", "2 root 0", "2 fitted 1", "2 root 1"]


def test_without_handlers_a_record_is_output_and_a_workers_own_handlers_work(local):
    printed = local.run("""
        import logging
        start(1)
        fetch(lambda: (logging.getLogger("fit").info("unseen"), logging.getLogger("fit").warning("seen")))
        everywhere(lambda: logging.basicConfig(level=logging.INFO, format="own %(message)s"))
        assert remote_call(logging.info, ANY, "console").result() is None
        everywhere(lambda: logging.root.addHandler(logging.FileHandler("worker.log")))
        fetch(logging.info, "file")
    """)
    assert printed.splitlines() == ["[worker 2] WARNING:fit:seen", "[worker 2] own console", "[worker 2] own file"]
    assert (local.folder / "worker.log").read_text() == "file\n"


class Odd(UserWarning):
    pass


def warn(_):
    warnings.warn("odd", Odd, stacklevel=1)


@pytest.mark.parametrize(("action", "count"), [("default", 1), ("always", 6), ("ignore", 0)])
def test_a_warning_arrives_as_often_as_the_filters_say(pair, action, count):
    for _ in range(2):
        with warnings.catch_warnings(record=True, action=action) as told:
            futures = [remote_call(warn, worker, 0) for worker in pair]
            [future.result() for future in futures]
            pmap(warn, range(4))
        assert [(one.category, str(one.message), one.filename) for one in told] == [(Odd, "odd", __file__)] * count
        assert all(one.message.worker in pair for one in told)
        assert ("Odd: odd" in futures[0].logs) == bool(count)


def test_warnings_are_shown_as_output_or_captured_by_logging(local):
    printed = local.run("""
        import logging, warnings
        start()
        everywhere(lambda: warnings.warn("plain"))
        logging.basicConfig(filename="run.log")
        logging.captureWarnings(True)
        fetch(lambda: warnings.warn("captured"))
    """)
    assert printed.startswith("[worker ") and printed.count("UserWarning: plain") == 1 and "captured" not in printed
    assert "UserWarning: captured" in (local.folder / "run.log").read_text()


@pytest.mark.slow
def test_a_flood_reaches_a_slow_handler_whole_and_in_order(pair):
    release, seen = threading.Event(), []

    class Slow(logging.Handler):
        def emit(self, record):
            release.wait()
            seen.append(int(record.getMessage()))

    logger = logging.getLogger("flood")
    logger.addHandler(handler := Slow())
    try:
        future = remote_call(lambda: [logging.getLogger("flood").error("%1000d", n) for n in range(6000)] and 0, ANY)
        future.result()
    finally:
        release.set()
    wait_until(lambda: len(seen) >= 6000)
    logger.removeHandler(handler)
    assert len(future.logs) < 1.1 * 2**20 and seen == list(range(6000))


@pytest.mark.slow
def test_a_jobs_records_go_to_its_log_at_the_scripts_level(detached):
    detached.run_quietly("""
        import logging
        logging.basicConfig(level=logging.INFO)
        log = logging.getLogger("fit")
        job = registry.submit(LocalManager(1), lambda: (log.info("fitted"), log.debug("too fine")))
        job.result()
        assert job.logs() == "INFO:fit:fitted\\n", job.logs()
    """)
