"""Every message that crosses a link after the handshake. Plain numbers, since msgpack packs them fastest.

Each call sent to a worker gets a *ticket*, and carries the worker's *epoch* as the driver last heard it. A runner
skips calls of an old epoch, so a supervisor takes back all unstarted work by starting a new one.
"""

from typing import Final

EXIT_HANDLER_SECONDS: Final = 60

# CONTROL lane, driver to supervisor
WELCOME: Final = 0  # (seconds between heartbeats, seconds a runner may stay frozen, seconds of the lease)
INTERRUPT: Final = 1  # (ticket)
RESUME: Final = 2  # (): all that follows is meant for the new runner
PREEMPT: Final = 3  # (grace, cause): behave as if the scheduler had sent its warning
LEAVE: Final = 4  # ()
PROBE: Final = 20  # (): send a SAMPLE
DUMP: Final = 21  # (): send a STACK
NAMED: Final = 30  # (the cluster's folder): another coordinator may follow this one, and will say there where it is
SET_UP: Final = 31  # (whether the runner has done all that comes before work, so that a successor can use it as it is)

# CONTROL lane, supervisor to driver
OUTPUT: Final = 11  # (ticket or 0, descriptor, bytes)
HANDBACK: Final = 12  # (epoch, ticket, item or None for its last): nothing after that item of that call will start
RUNNER_DIED: Final = 13  # (epoch, ticket last started, item, the Fault (NOBODY if it was spent), cause, peak memory)
DRAINING: Final = 14  # (cause, whether the deadline caused it, whether it must stay until the scheduler ends it)
GOODBYE: Final = 15  # (cause, whether the running call may be to blame)
TIDYING: Final = 16  # (whole seconds so far): the runner is still in its exit handlers
SAMPLE: Final = 22  # (the fields of a `views.Sample`): also as its heartbeat, and before it leaves
STACK: Final = 23  # (the runner's frames, innermost first)
ADOPTED: Final = (
    32  # (the successor's generation, the runner's process id): what came before was meant for the dead one
)

# CALLS lane, driver to runner: (ticket, epoch, function, arguments, flags, timeout, patience, checkpoint, state)
# None for the function or the patience means that it shares that of the call before it in the envelope.
STABLE: Final = 1  # flag: the loaded function may be kept for the next call with the same bytes
BATCH: Final = 2  # flag: the function runs map items, and times them itself
SCALARS: Final = 4  # flag: the arguments are a tuple of built-in scalars, marshalled, which is quicker than pickled
HOLDS: Final = 1 << 10  # flag: it has needs, and the runner is to ask which workers it holds
CHORE: Final = 8  # flag: it sets the runner up or tidies it, and does not count as work that the runner has done
FRESH: Final = 16  # flag: a runner that has done other work must leave it to its successor
GANG: Final = 64  # flag: it is for all workers of its target at once, and is itself never sent
RANK: Final = 128  # flag: it is one worker's part of a gang, and runs again only with the others
BUNDLED: Final = 256  # flag: the arguments are a bundle, which the function is given unopened
TRACED: Final = 512  # flag: a stored map's item made it. The function is in a bundle, see `file_reads.traced`
LABELLED: Final = 1 << 11  # flag: it is one item of a map, whose index begins each line of its output

# CALLS lane, runner to driver: (ticket, outcome, payload, seconds, peak memory or 0)
PLAIN: Final = 0  # a small value of built-in types: loading it is quick and runs no user code
VALUE: Final = 1
RAISED: Final = 2
UNLOADABLE: Final = 3  # like RAISED, but the call never began
TIMED_OUT: Final = 4  # the payload is an error that shows where it was
REQUEUED: Final = 5
SKIPPED: Final = 6  # the payload is the new epoch
FAILED: Final = 7  # only in the driver's answers about a call: the payload is the pickled error that ended it
SPENT: Final = 8  # with ticket 0: the runner starts no more calls, and is about to exit
BY_RANK: Final = 9  # only of a gang: a bundle of all results, or of one error under the head (rank, worker, outcome)

# SERVICE lane, either way
ASK: Final = 0  # (request number or 0 for no answer, the number of its kind in `requests`, its fields)
# A client adds a ticket to an ASK: that of the call which it started last, or 0 if it is no runner.
ANSWER: Final = 1  # (request number, success, value or pickled exception)
ABANDON: Final = 2  # (request number)
